"""The calls on claims that exist."""

import itertools

from oslo_log import log

from scheduler._model.claim import Claim, Origin
from scheduler._model.input.parsing import Limit, Name, Text
from scheduler._model.records import Changes
from scheduler._model.results import ClaimResult, Release
from scheduler._service.access import ANYONE
from scheduler._service.admission import named_host
from scheduler._service.call import Call
from scheduler._service.redaction import FAULT
from scheduler._service.registry import declare
from scheduler._state.proposal import Proposal
from scheduler._state.state import State
from scheduler._state.views import claim_view, fault_of
from scheduler.errors import Conflict, NotFound

LOG = log.getLogger(__name__)


@declare(ANYONE)
def confirm(call: Call, instance_uuid: Name, claim_id: Name | None = None) -> ClaimResult:
    def activate(state: State) -> Proposal[ClaimResult]:
        own = own_claims(call, instance_uuid)
        claim = next((claim for claim in own if claim_id in (None, claim.id)), None)
        if claim is None:
            raise no_claim(instance_uuid, claim_id)
        check_devices(call, claim)
        if claim.state == "pending" and claim.overstays:
            raise Conflict(f"instance {instance_uuid!r} cannot start: its lease has ended")
        changes = Changes(activated=[claim.id] if claim.state == "pending" else [])
        return Proposal(claim_view(state, claim.activated()), changes)

    confirmed = call.commit(activate)
    LOG.info("Instance %s is confirmed on %s", instance_uuid, confirmed["host"])
    return confirmed


@declare(ANYONE)
def release(call: Call, instance_uuid: Name, claim_id: Name | None = None) -> Release:
    """The instance has stopped, so in a move either claim's id ends both."""

    def end(_: State) -> Proposal[list[Claim]]:
        own = own_claims(call, instance_uuid)
        ended = own if any(claim_id in (None, claim.id) for claim in own) else []
        return Proposal(ended, Changes(ended=[claim.id for claim in ended]))

    for claim in (ended := call.commit(end)):
        LOG.info("Instance %s is released from %s", instance_uuid, claim.host)
    return {"instance_uuid": instance_uuid, "released": bool(ended)}


@declare(ANYONE, reads=True, paged_by="claim_id")
def list_claims(
    call: Call,
    host: Name | None = None,
    instance_uuid: Name | None = None,
    project_id: Name | None = None,
    orphans: bool = False,
    faulty: bool = False,
    after: Text | None = None,
    limit: Limit | None = None,
) -> list[ClaimResult]:
    """By host; or with `after` or `limit`, by id."""
    state = call.state
    if host is not None:
        call.access.let_name_hosts()
    project_id = call.access.visible_project(project_id)
    hosts = state.table if host is None else [named_host(call, host)]
    claims = {key: c for one in hosts for key, c in (one.claims | one.holds).items()}
    if after is None and limit is None:
        ordered = sorted(claims.values(), key=_by_place)
    else:
        ordered = [claims[key] for key in sorted(claims) if key > (after or "")]
    views = (
        claim_view(state, claim)
        for claim in ordered
        if project_id in (None, claim.project_id)
        if instance_uuid in (None, claim.instance_uuid)
    )
    wanted = (v for v in views if (v["orphan"] or not orphans) and (v["fault"] or not faulty))
    return list(itertools.islice(wanted, limit))


def own_claims(call: Call, instance_uuid: str) -> list[Claim]:
    """An instance's claim, and then its destination if it is moving. Another project's has none."""
    claims = call.state.claims_of(instance_uuid)
    return claims if claims and call.access.acts_for(claims[0].project_id) else []


def required_claims(call: Call, instance_uuid: str, claim_id: str | None = None) -> list[Claim]:
    """As `own_claims`, for a call that moves one. `claim_id` is only for the error."""
    claims = own_claims(call, instance_uuid)
    if not claims:
        raise no_claim(instance_uuid, claim_id)
    if Origin.of(claims[0]).instance.mirrored:
        raise Conflict(f"instance {instance_uuid!r} is mirrored: move it where it is owned")
    return claims


def check_devices(call: Call, claim: Claim) -> None:
    if failure := fault_of(call.state, claim):
        cause = failure if call.access.sees_hosts else FAULT
        raise Conflict(f"instance {claim.instance_uuid!r} cannot start: {cause}")


def no_claim(instance_uuid: str, claim_id: str | None) -> NotFound:
    which = f"no claim {claim_id!r}" if claim_id else "no claim"
    return NotFound(f"instance {instance_uuid!r} has {which}: any that it had has ended")


def _by_place(claim: Claim) -> tuple[str, str, str, float]:
    return claim.host, claim.instance_uuid, claim.move or "", claim.starts_at
