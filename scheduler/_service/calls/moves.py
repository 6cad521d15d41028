"""Resize and migration. Source and destination are both held until one is given up."""

from typing import Any

from oslo_log import log

from scheduler._model.claim import Origin
from scheduler._model.input.parsing import Name
from scheduler._service.access import ANYONE, LEAVE_LEASE
from scheduler._service.calls.claims import check_devices, no_claim, required_claims
from scheduler._service.placing.admission import admitted
from scheduler._service.placing.deciding import decide
from scheduler._service.placing.moving import move_request
from scheduler._service.registry import Call, declare
from scheduler._service.views import Json, claim_view
from scheduler.errors import Conflict

LOG = log.getLogger(__name__)


@declare(ANYONE)
def begin_move(call: Call, instance_uuid: Name, request: dict[str, Any] | None = None) -> Json:
    with call.core.lock:
        own, policy = required_claims(call, instance_uuid), call.core.replica.policy
    asked = move_request(policy, own[0], request or {})
    # An operator's own project does not rub off on an instance that has none.
    kept: dict[str, Any] = {"project_id": asked.project_id, "pci_aliases": asked.pci_aliases}
    was = Origin.of(own[0]).instance
    if (asked.flavor, asked.query) == (was.flavor, was.query):
        kept["flavor"] = was.flavor  # with its name, whatever the catalogue has by now
    if not any(map((request or {}).get, ("hints", "group"))):
        kept["sees"] = was.sees  # they are still the words of whoever wrote them
    meant = admitted(call, asked).model_copy(update=kept)
    has_an_end = own[0].ends_at is not None or own[0].overstays
    if has_an_end and not (meant.lease or meant.aggregate in policy.private):
        call.access.require(LEAVE_LEASE, "a move out of a lease")
    answer = decide(call, meant, source=own[0].id)
    (selection,) = answer.pop("selections")
    return {**selection, **answer}


@declare(ANYONE)
def confirm_move(call: Call, instance_uuid: Name, claim_id: Name | None = None) -> Json:
    """`claim_id` is the destination's."""
    return _finish(call, instance_uuid, claim_id, "confirmed")


@declare(ANYONE)
def revert_move(call: Call, instance_uuid: Name, claim_id: Name | None = None) -> Json:
    """`claim_id` is the destination's."""
    return _finish(call, instance_uuid, claim_id, "reverted")


def _finish(call: Call, uuid: str, claim_id: str | None, outcome: str) -> Json:
    with call.core.lock:
        with call.transaction() as transaction:
            own = required_claims(call, uuid, claim_id)
            kept = own[-1] if outcome == "confirmed" else own[0]
            # The destination of a reverted move is gone, so its id cannot be checked.
            if claim_id not in (None, own[-1].id) and not kept.move == outcome == "reverted":
                raise no_claim(uuid, claim_id)
            if kept.is_moving:
                if outcome == "confirmed":
                    check_devices(call, kept)
                transaction.changes.ended += [claim.id for claim in own if claim is not kept]
                kept = kept.without_its_other_end()
                transaction.changes.amended.append(kept)
            elif kept.move != outcome:
                last = f": its last move was {kept.move}" if kept.move else ""
                raise Conflict(f"instance {uuid!r} is not moving{last}")
        LOG.info("The move of instance %s is %s: it is on %s", uuid, outcome, kept.host)
        return claim_view(call.core.replica, kept)
