"""The calls that choose a host and claim it."""

from collections.abc import Iterable
from dataclasses import replace

from oslo_log import log

from scheduler.engine.placing import Placement, plan
from scheduler.engine.routing import route
from scheduler.errors import Conflict, NoValidHost
from scheduler.model.claim import Claim, Origin
from scheduler.model.parsing import Name
from scheduler.model.request import Request, new_id
from scheduler.service.calls.claims import current_claim, no_claim
from scheduler.service.calls.hosts import named_host
from scheduler.service.core import Core
from scheduler.service.orders import Order, as_meant, hint_outcomes, unread_specs, walk
from scheduler.service.registry import Call, declare
from scheduler.service.replica import Replica
from scheduler.service.views import Json, selection

LOG = log.getLogger(__name__)

#: Claims with their origins, by instance.
Held = dict[str, tuple[Claim, Origin]]


@declare(operators_only=False)
def select_destinations(call: Call, request: Request) -> Json:
    request = as_meant(call, request)
    fingerprints = request.fingerprints()
    # Before the policy is consulted, since a repeat stays one whatever has become of its flavor.
    with call.core.lock:
        held = _already_held(call.core.replica, fingerprints)
    if len(held) == len(fingerprints):
        return _answer(held, fingerprints)
    return walk(call, request, lambda order: _select(call, order, fingerprints))


@declare(operators_only=False)
def claim_alternate(
    call: Call, instance_uuid: Name, host: Name, claim_id: Name | None = None
) -> Json:
    core = call.core
    with core.lock:
        named_host(call, host)
    with core.lock, call.transaction() as transaction:
        old = current_claim(call, instance_uuid)
        if old is None:
            raise no_claim(instance_uuid, claim_id)
        origin = Origin.of(old)
        if old.host == host and claim_id in (None, old.id, origin.replaces):
            return selection(old, origin)  # a repeat
        if claim_id not in (None, old.id):
            raise no_claim(instance_uuid, claim_id)
        if here := core.serves(old.aggregate):
            new, origin = _recheck(core, old, origin, host)
            transaction.changes.ended.append(old.id)
            transaction.changes.claimed.append(new)
    if not here:
        arguments = {"instance_uuid": instance_uuid, "host": host, "claim_id": old.id}
        return dict(call.forward(old.aggregate, "claim_alternate", **arguments))
    LOG.info("Instance %s goes to the alternate %s, from %s", instance_uuid, host, old.host)
    return selection(new, origin)


def _select(call: Call, order: Order, fingerprints: dict[str, str]) -> Json:
    core = call.core
    refusals = []
    for aggregate in order.route.aggregates:
        try:
            if not core.serves(aggregate):
                request = order.request.to_json()
                return dict(call.forward(aggregate, "select_destinations", request=request))
            with core.lock:
                held = _claim(call, order, aggregate, fingerprints)
            return _answer(held, fingerprints)
        except NoValidHost as refusal:
            refusals.append(str(refusal))
    raise NoValidHost("; ".join(refusals) or order.route.dead_end)


def _claim(call: Call, order: Order, aggregate: str, fingerprints: dict[str, str]) -> Held:
    """Choose from memory, then lock the ledger and choose again only if the choice went stale."""
    core, replica = call.core, call.core.replica
    held, new = _choose(core, order, aggregate, fingerprints)
    with call.transaction() as transaction:
        order.check_policy(replica)
        stale = any(claim.host in transaction.touched for claim, _ in (held | new).values())
        if stale or any(map(replica.claim_of, new)):
            held, new = _choose(core, order, aggregate, fingerprints)
        transaction.changes.claimed += [claim for claim, _ in new.values()]
    for claim, _ in new.values():
        LOG.info("Instance %s goes to %s in %s", claim.instance_uuid, claim.host, aggregate)
    return held | new


def _choose(
    core: Core, order: Order, aggregate: str, fingerprints: dict[str, str]
) -> tuple[Held, Held]:
    """The claims that the request's instances have already, and those that the rest would get."""
    replica, table = core.replica, core.replica.table
    order.check_policy(replica)
    held = _already_held(replica, fingerprints)
    stack = core.stacks.serving(table.policy, aggregate)
    waiting = [instance for instance in order.instances if instance.uuid not in held]
    scope = order.route.scope(table, aggregate)
    chosen = plan(table, stack, scope, waiting, replica.settings.max_alternates)
    if chosen.refusal:
        raise NoValidHost(f"aggregate {aggregate!r}: {chosen.refusal}")

    hints = hint_outcomes(stack, order.instances[0])
    warnings = tuple(unread_specs(table, stack, aggregate, order.instances))
    new: Held = {}
    for placement in chosen.placements:
        instance = placement.instance
        origin = Origin(
            instance, fingerprints[instance.uuid], placement.alternates, hints, warnings
        )
        new[instance.uuid] = _pending(replica, placement, aggregate, origin), origin
    return held, new


def _recheck(core: Core, old: Claim, origin: Origin, host: str) -> tuple[Claim, Origin]:
    """The claim that would replace `old` on `host`, under the policy of today."""
    replica, table = core.replica, core.replica.table
    if old.aggregate not in table.policy.aggregate_names:
        raise NoValidHost(f"aggregate {old.aggregate!r} no longer exists")
    way = route(table, [origin.instance], old.aggregate)
    if way.aggregates != [old.aggregate]:
        raise NoValidHost(
            way.dead_end or f"aggregate {old.aggregate!r} no longer governs its hosts"
        )
    scope = way.scope(table, old.aggregate) & table.named([host])
    if not scope.any():
        raise NoValidHost(f"that host is not in aggregate {way.label or old.aggregate!r}")
    stack = core.stacks.serving(table.policy, old.aggregate)
    chosen = plan(table, stack, scope, [origin.instance], alternates=0)
    if chosen.refusal:
        raise NoValidHost(f"that host cannot take the instance: {chosen.refusal}")
    left = tuple(name for name in origin.alternates if name != host)
    origin = replace(origin, alternates=left, replaces=old.id)
    return _pending(replica, chosen.placements[0], old.aggregate, origin), origin


def _already_held(replica: Replica, fingerprints: dict[str, str]) -> Held:
    held: Held = {}
    for uuid, fingerprint in fingerprints.items():
        if claim := replica.claim_of(uuid):
            origin = Origin.of(claim)
            if origin.fingerprint != fingerprint:
                raise Conflict(
                    f"instance {uuid!r} has a claim for another request: release it first"
                )
            held[uuid] = claim, origin
    return held


def _pending(replica: Replica, placement: Placement, aggregate: str, origin: Origin) -> Claim:
    now = replica.clock()
    return Claim(
        id=new_id(),
        instance_uuid=placement.instance.uuid,
        host=placement.host,
        allocations=placement.allocations,
        starts_at=now,
        expires_at=now + replica.settings.claim_timeout,
        aggregate=aggregate,
        project_id=placement.instance.project_id,
        revision=replica.revision,
        origin=origin.encode(),
    )


def _answer(held: Held, instances: Iterable[str]) -> Json:
    claims = [held[uuid] for uuid in instances]
    origin = claims[0][1]
    return {
        "selections": [selection(*claim) for claim in claims],
        "hints": origin.hints,
        "warnings": list(origin.warnings),
    }
