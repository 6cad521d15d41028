"""The calls on claims that exist."""

from oslo_log import log

from scheduler.errors import Conflict, Forbidden, NotFound
from scheduler.model.claim import Claim
from scheduler.model.parsing import Name
from scheduler.service.calls.hosts import named_host
from scheduler.service.registry import Call, declare
from scheduler.service.views import Json, claim_view

LOG = log.getLogger(__name__)


@declare(operators_only=False)
def confirm(call: Call, instance_uuid: Name, claim_id: Name | None = None) -> Json:
    replica = call.core.replica
    with call.core.lock:
        with call.transaction() as transaction:
            claim = current_claim(call, instance_uuid, claim_id)
            if claim is None:
                raise no_claim(instance_uuid, claim_id)
            if failure := replica.host(claim.host).failure(claim):
                raise Conflict(f"instance {instance_uuid!r} cannot start: {failure}")
            if claim.state == "pending":
                transaction.changes.activated.append(claim.id)
        LOG.info("Instance %s is confirmed on %s", instance_uuid, claim.host)
        return claim_view(claim.activated(), replica.host(claim.host))


@declare(operators_only=False)
def release(call: Call, instance_uuid: Name, claim_id: Name | None = None) -> Json:
    with call.core.lock, call.transaction() as transaction:
        if claim := current_claim(call, instance_uuid, claim_id):
            transaction.changes.ended.append(claim.id)
    if claim:
        LOG.info("Instance %s is released from %s", instance_uuid, claim.host)
    return {"instance_uuid": instance_uuid, "released": claim is not None}


@declare(operators_only=False)
def list_claims(call: Call, host: Name | None = None) -> list[Json]:
    replica = call.core.replica
    with call.core.lock:
        claims = replica.claims if host is None else named_host(call, host).claims
        return [
            claim_view(claim, replica.host(claim.host))
            for claim in sorted(claims.values(), key=lambda c: (c.host, c.instance_uuid))
            if call.context.acts_for(claim.project_id)
        ]


def current_claim(call: Call, instance_uuid: str, claim_id: str | None = None) -> Claim | None:
    """An instance's claim, unless `claim_id` names an earlier one."""
    claim = call.core.replica.claim_of(instance_uuid)
    if claim and not call.context.acts_for(claim.project_id):
        raise Forbidden(f"instance {instance_uuid!r} belongs to another project")
    return claim if claim and claim_id in (None, claim.id) else None


def no_claim(instance_uuid: str, claim_id: str | None) -> NotFound:
    which = f"no claim {claim_id!r}" if claim_id else "no claim"
    return NotFound(f"instance {instance_uuid!r} has {which}: any that it had has ended")
