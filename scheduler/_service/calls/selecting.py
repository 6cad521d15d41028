"""The calls that choose a host for a new instance, and claim it."""

from dataclasses import replace

from oslo_log import log

from scheduler._engine.choosing.placement import check_is_final
from scheduler._engine.choosing.placing import plan
from scheduler._engine.choosing.routing import Route, route
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.hints import OVERRIDES
from scheduler._model.claim import Claim, Origin
from scheduler._model.decision import Decision
from scheduler._model.input.parsing import Name
from scheduler._model.request import Instance, Request
from scheduler._service.access import ANYONE
from scheduler._service.calls.claims import no_claim, required_claims
from scheduler._service.naming import named_host
from scheduler._service.placing import deciding, outcomes
from scheduler._service.placing.admission import admitted
from scheduler._service.placing.orders import search_in
from scheduler._service.registry import Call, declare
from scheduler._service.replica import Transaction
from scheduler._service.views import Json, selection
from scheduler.errors import Conflict

LOG = log.getLogger(__name__)


@declare(ANYONE)
def select_destinations(call: Call, request: Request) -> Json:
    return deciding.decide(call, admitted(call, request))


@declare(ANYONE)
def claim_alternate(
    call: Call, instance_uuid: Name, host: Name, claim_id: Name | None = None
) -> Json:
    """During a move, it is the destination that is swapped."""
    core = call.core
    call.access.let_name_hosts()
    # Suggesting a name for a misspelt one is slow, so the ledger is not locked for it.
    with core.lock:
        named_host(call, host)
    with core.lock, call.transaction() as transaction:
        own = required_claims(call, instance_uuid, claim_id)
        old = own[-1]
        origin = Origin.of(old)
        if old.host == host and claim_id in (None, old.id, origin.replaces):
            return selection(old, origin)  # a repeat
        if claim_id == own[0].id != old.id:
            raise Conflict(f"instance {instance_uuid!r} is moving, and that claim is its source")
        if claim_id not in (None, old.id):
            raise no_claim(instance_uuid, claim_id)
        swapped = _swap(call, transaction, own, host) if core.serves(old.aggregate) else None
    if swapped is None:
        arguments = {"instance_uuid": instance_uuid, "host": host, "claim_id": old.id}
        return dict(call.forward(old.aggregate, "claim_alternate", **arguments))
    if isinstance(swapped, Exception):
        raise swapped
    outcomes.count_placed(call, "claim_alternate")
    LOG.info("Instance %s goes to the alternate %s, from %s", instance_uuid, host, old.host)
    return swapped


def _swap(call: Call, transaction: Transaction, own: list[Claim], host: str) -> Json | Exception:
    """Recheck under the policy of today. A refusal is returned, so that its record is committed."""
    core, replica, old = call.core, call.core.replica, own[-1]
    origin, uuid = Origin.of(old), old.instance_uuid
    decisions = replica.decisions(transaction.session)
    asked = {"instances": [{"uuid": uuid}], "force_hosts": [host]}
    record = outcomes.new_decision(call, "claim_alternate", old.project_id, asked)

    def refuse(record: Decision) -> Exception:
        return outcomes.refusal_error(call, record, decisions.add(record, {uuid: None}))

    instance = _as_it_stands(call, old, origin, host)
    way = _way_to(replica.table, instance, old.aggregate)
    if way.dead_end:
        return refuse(replace(record, refusal=way.dead_end))
    with search_in(replica.book, core.stacks, way, old.aggregate, [instance], core.draw) as found:
        search, instances = found[0].only(host), found[1]
        if not search.scope.any():
            place = "its lease" if instance.lease else f"aggregate {way.label or old.aggregate!r}"
            return refuse(replace(record, refusal=f"that host is not in {place}"))
        planned = plan(search, instances, 0, own)
        if planned.refusal:
            check_is_final(planned.refusal.funnel, planned.refusal.text)
            tried = outcomes.refused_attempt(search, old.aggregate, instances, planned.refusal, own)
            refusal = f"that host cannot take the instance: {planned.refusal.text}"
            return refuse(replace(record, refusal=refusal, tried=[tried]))

    (placement,) = planned.placements
    left = tuple(name for name in origin.alternates if name != host)
    origin = replace(origin, alternates=left, hints=placement.hints, replaces=old.id)
    new = outcomes.pending_claim(replica, placement, old.aggregate, origin, {})
    transaction.changes.ended.append(old.id)
    transaction.changes.claimed.append(outcomes.as_destination(new) if old.is_moving else new)
    record = replace(record, aggregate=old.aggregate, stack=search.stack.name, hints=origin.hints)
    decisions.add(record, {uuid: placement.choice})
    return selection(new, origin)


def _as_it_stands(call: Call, claim: Claim, origin: Origin, host: str) -> Instance:
    """The instance, without what was meant only for the call that placed it."""
    instance = origin.instance

    def still_counts(hint: str) -> bool:
        # An administrator's override opens the hosts that it offered, and no others.
        is_offered = hint not in OVERRIDES or host in origin.alternates
        return is_offered or call.access.allows(call.access.rule_of_hint(hint))

    hints = {name: value for name, value in instance.hints.items() if still_counts(name)}
    return replace(instance, hints=hints, leaves=instance.leaves if claim.is_moving else None)


def _way_to(table: HostTable, instance: Instance, aggregate: str) -> Route:
    for name in filter(None, (aggregate, instance.aggregate)):
        if name not in table.policy.aggregate_names:
            return Route([], f"aggregate {name!r} no longer exists")
    way = route(table, [instance], aggregate)
    if way.aggregates != [aggregate]:
        return Route([], way.dead_end or f"aggregate {aggregate!r} no longer governs its hosts")
    return way
