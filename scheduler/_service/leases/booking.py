"""Walks a lease's route until an aggregate takes it.

Every aggregate is first asked for room that costs nobody anything. Only then does one of them
queue the lease, or evict for it.
"""

import hashlib
import json
from dataclasses import replace

from scheduler._engine.choosing.placement import Refusal, awaits_hosts
from scheduler._engine.choosing.routing import Purpose
from scheduler._leases.eviction import Eviction
from scheduler._leases.planner import Planner
from scheduler._leases.whole_hosts import about_hosts, shares_metal
from scheduler._model.claim import Origin
from scheduler._model.flavor import Flavor
from scheduler._model.input.parsing import Value, suggest
from scheduler._model.lease import Lease, Private
from scheduler._model.request import Instance, Request
from scheduler._service.placing.orders import Order, check_ids, step, walk
from scheduler._service.placing.outcomes import as_attempt, count_placed, recorded_refusal
from scheduler._service.placing.unread import check_gets_its_devices, without_effect
from scheduler._service.registry import BETWEEN_WORKERS, Call, declare
from scheduler._service.times import BEST_EFFORT, NOW, iso_time, moment
from scheduler._service.views import Json
from scheduler.errors import Conflict, InvalidRequest


class Terms(Value):
    """All that is asked of a lease beside its request."""

    id: str
    #: As the caller wrote it.
    start: str
    #: None for now, and for the queue.
    start_at: int | None = None
    duration: int | None = None
    preemptible: bool = False
    priority: int = 0
    private: Private | None = None

    @property
    def purpose(self) -> Purpose:
        return "hosts" if self.private else "lease"

    def fingerprint(self, request: Request) -> str:
        """Without ids, which a client makes up afresh for each call."""
        asked = request.model_copy(update={"sees": "all"}).to_json()
        asked["instances"] = [member | {"uuid": None} for member in asked["instances"]]
        terms = self.model_dump(mode="json", exclude={"id", "start_at"})
        return hashlib.sha256(json.dumps([asked, terms], sort_keys=True).encode()).hexdigest()[:32]


class _Refused(Exception):
    def __init__(self, refusal: Refusal, stack: str, earliest: int | None = None) -> None:
        self.refusal, self.stack, self.earliest = refusal, stack, earliest


def make_lease(call: Call, request: Request, terms: Terms) -> str:
    """Return the id of the lease, which exists already if the call is a repeat."""
    replica = call.core.replica
    with call.core.lock:
        known = _namesake(call, terms) or replica.lease(terms.id)
        now = int(replica.clock())
    if known:
        return _repeated(known, request, terms)
    if terms.start not in (NOW, BEST_EFFORT):
        terms = terms.model_copy(update={"start_at": moment(terms.start, now)})
    return walk(call, request, lambda order: _visit(call, order, terms), terms.purpose)


@declare(BETWEEN_WORKERS)
def book_here(call: Call, request: Request, version: int, terms: Terms, at_any_cost: bool) -> Json:
    def visit(order: Order, aggregate: str) -> Json:
        return _attempt(call, order, terms, aggregate, at_any_cost)

    return step(call, request, version, visit, terms.purpose)


def _visit(call: Call, order: Order, terms: Terms) -> str:
    core, aggregates = call.core, order.route.aggregates
    name = "allocate_hosts" if terms.private else "create_lease"
    for at_any_cost in (False, True) if aggregates[1:] else (True,):
        outcomes = []
        for aggregate in aggregates:
            if core.serves(aggregate):
                outcome = _attempt(call, order, terms, aggregate, at_any_cost)
            else:
                asked = terms.model_dump(mode="json")
                outcome = order.forward(
                    call, aggregate, "book_here", terms=asked, at_any_cost=at_any_cost
                )
            if "booked" in outcome:
                count_placed(call, name)
                return str(outcome["booked"])
            outcomes.append(outcome)
        if any(awaits_hosts(one["refused"]["funnel"]) for one in outcomes):
            break

    starts = [outcome["earliest"] for outcome in outcomes if outcome["earliest"]]
    remark = f"; the earliest start that would fit is {iso_time(min(starts))}" if starts else ""
    raise recorded_refusal(call, order, name, [one["refused"] for one in outcomes], remark)


def _attempt(call: Call, order: Order, terms: Terms, aggregate: str, at_any_cost: bool) -> Json:
    def work(planner: Planner) -> str:
        if known := _namesake(call, terms) or planner.draft.get(terms.id):
            return _repeated(known, order.request, terms)
        order.check_policy(planner.draft.book.table)
        check_ids(planner.draft.book.table, order.instances)
        lease = _drawn_up(planner, order, terms, aggregate)
        if lease.private and call.access.is_tenant:
            policy = planner.draft.book.table.policy
            if cause := shares_metal(policy, aggregate, lease.private.stack):
                raise _Refused(Refusal(f"the stack {cause}", False), planner.stack_name(lease))
        if lease.state == "queued":
            _enqueue(call, planner, lease, at_any_cost)
        else:
            _reserve(planner, lease, max(terms.start_at or 0, planner.draft.now), at_any_cost)
        return lease.id

    try:
        with call.core.lock:
            return {"booked": call.change_leases(work)}
    except _Refused as refused:
        attempt = as_attempt(aggregate, refused.stack, refused.refusal)
        return {"refused": attempt, "earliest": refused.earliest}


def _drawn_up(planner: Planner, order: Order, terms: Terms, aggregate: str) -> Lease:
    draft, request, private = planner.draft, order.request, terms.private
    table, policy = draft.book.table, draft.book.table.policy
    if private:
        if private.name in policy.aggregate_names:
            raise Conflict(f"aggregate {private.name!r} exists already")
        stack = private.stack or policy.stack_of(aggregate)[0]
        if stack not in policy.stack_names:
            slip = suggest(stack, policy.stack_names)
            raise InvalidRequest(f"stack: no stack is named {stack!r}{slip}")
        private = replace(private, stack=stack)
    lease = Lease(
        id=terms.id,
        state="queued" if terms.start == BEST_EFFORT else "reserved",
        request=request.written_out(policy.flavors, policy.pci_aliases).to_json(),
        fingerprint=terms.fingerprint(request),
        aggregate=aggregate,
        project_id=request.project_id,
        created_at=draft.now,
        arrival=draft.revision,
        duration=terms.duration,
        priority=terms.priority,
        preemptible=terms.preemptible,
        is_best_effort=terms.start == BEST_EFFORT,
        private=private,
        origin=_rule_of_group(order.instances[0]) if request.group else "",
    )
    search, instances = planner.search(lease, table)
    check_gets_its_devices(search, aggregate, instances)
    return replace(lease, warnings=tuple(without_effect(search, aggregate, instances)))


def _rule_of_group(instance: Instance) -> str:
    """An origin without all else that may be large, since the lease has its request."""
    bare = replace(instance, flavor=Flavor(), query=None, ignore_hosts=(), force_hosts=())
    bare = replace(bare, properties={}, hints={}, image_properties={})
    return Origin(bare, "", (), {}, ()).encode()


def _enqueue(call: Call, planner: Planner, lease: Lease, may_wait: bool) -> None:
    draft = planner.draft
    draft.put(lease)
    call.core.leasing.follow_up(planner)
    if draft.leases[lease.id].state == "active":
        return
    if not draft.leases[lease.id].holds:
        # The queue only flags what is wrong with a request. Here it is raised, to its caller.
        at_once = planner.rehoused(lease.booked(draft.now), ())
        if isinstance(at_once, Refusal) and (never := _never(planner, lease)):
            raise never
    if not may_wait:
        raise _Refused(Refusal("it would have to wait", False), planner.stack_name(lease))


def _reserve(planner: Planner, lease: Lease, start: int, may_evict: bool) -> None:
    draft, asked = planner.draft, lease.booked(start)
    if isinstance(outcome := planner.rehoused(asked, ()), Lease):
        draft.put(outcome)
        return
    if not may_evict or awaits_hosts(outcome.funnel):
        raise _Refused(outcome, planner.stack_name(lease))
    if never := _never(planner, lease):
        raise never
    eviction = Eviction(planner, asked)
    if eviction.carry_out():
        return
    later, text = planner.earliest(lease, start), outcome.text
    if lease.private:
        text = about_hosts(text)
    if eviction.lacks_only_notice():
        text += f"; a start at least {draft.book.notice} s ahead could evict preemptible leases"
    elif not later:
        text += "; no later start would fit while the hosts and their instances stay as they are"
    raise _Refused(
        replace(outcome, text=text), planner.stack_name(lease), later.start if later else None
    )


def _never(planner: Planner, lease: Lease) -> _Refused | None:
    planned = planner.at_best(lease)
    if refusal := planned.refusal:
        text = f"it could never fit: even if all were empty and in service, {refusal.text}"
        if lease.private:
            found = len(planned.placements)
            text = f"it could never fit: it has only {found} of the kind of host that was asked for"
        words = refusal if refusal.for_hints else replace(refusal, text=text)
        return _Refused(words, planner.stack_name(lease))
    return None


def _namesake(call: Call, terms: Terms) -> Lease | None:
    """The lease of the private aggregate that has the name asked for."""
    replica = call.core.replica
    private = replica.policy.private.get(terms.private.name) if terms.private else None
    return replica.book.leases[private.lease_id] if private else None


def _repeated(known: Lease, request: Request, terms: Terms) -> str:
    if known.fingerprint != terms.fingerprint(request):
        which = f"aggregate {terms.private.name!r}" if terms.private else f"lease {terms.id!r}"
        is_ours = known.project_id == request.project_id
        raise Conflict(
            f"{which} exists already, {'on other terms' if is_ours else 'in another project'}"
        )
    if not known.is_live:
        raise Conflict(f"lease {known.id!r} was made already, and is {known.state}: give a new id")
    return known.id
