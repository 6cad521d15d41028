"""Walks a request's route until an aggregate places it, and claims and records the outcome."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from oslo_log import log

from scheduler._engine.choosing.groups import hosts_of_members
from scheduler._engine.choosing.offers import offers
from scheduler._engine.choosing.placing import plan
from scheduler._engine.choosing.search import Search
from scheduler._engine.judging.hints import worst
from scheduler._leases.inside import as_booked
from scheduler._model.claim import Claim, Origin
from scheduler._model.decision import Attempt, Choices, Decision
from scheduler._model.input.parsing import Name
from scheduler._model.request import Request, fingerprints
from scheduler._service.placing.moving import given_up, keeps_its_size, leaving
from scheduler._service.placing.orders import Order, check_ids, step, walk
from scheduler._service.placing.outcomes import (
    as_destination,
    count_placed,
    new_decision,
    pending_claim,
    recorded_refusal,
    refused_attempt,
)
from scheduler._service.placing.unread import check_gets_its_devices, without_effect
from scheduler._service.registry import BETWEEN_WORKERS, Call, declare
from scheduler._service.replica import Replica
from scheduler._service.views import Json, selection
from scheduler.errors import Conflict

LOG = log.getLogger(__name__)

#: Claims with their origins, by instance.
Held = dict[str, tuple[Claim, Origin]]


@dataclass(frozen=True, slots=True)
class Goal:
    """The claims that a call is after."""

    request: Json
    #: A digest of what is asked for each instance.
    fingerprints: dict[str, str]
    #: The id of the claim that the instance moves from, if this is a move.
    source: str | None

    @classmethod
    def of(cls, request: Request, source: str | None) -> "Goal":
        written = request.to_json()
        return cls(written, fingerprints(written), source)

    @property
    def call_name(self) -> str:
        return "begin_move" if self.source else "select_destinations"

    def held(self, replica: Replica) -> Held:
        """Those of them that exist already, since the call is a repeat."""
        held: Held = {}
        for uuid, fingerprint in self.fingerprints.items():
            claims = replica.claims_of(uuid)
            if self.source:
                if not claims or claims[0].id != self.source:
                    raise Conflict(f"instance {uuid!r} was released or moved meanwhile")
                claims = claims[1:]
            if claims:
                origin = Origin.of(claims[0])
                if origin.fingerprint != fingerprint:
                    raise Conflict(
                        f"instance {uuid!r} is in another move: confirm or revert it first"
                        if self.source
                        else f"instance {uuid!r} has a claim for another request: release it first"
                    )
                if claims[0].overstays and origin.instance.lease:
                    raise Conflict(f"instance {uuid!r} overstays its lease: release it first")
                held[uuid] = claims[0], origin
        return held


@dataclass(frozen=True, slots=True)
class _Chosen:
    search: Search
    held: Held
    new: Held
    choices: Choices


def decide(call: Call, request: Request, source: str | None = None) -> Json:
    goal = Goal.of(request, source)
    # Before the policy is consulted, since a repeat stays one whatever has become of its flavor.
    with call.core.lock:
        held = goal.held(call.core.replica)
    if len(held) == len(goal.fingerprints):
        return _answer(held, goal.fingerprints)
    return walk(call, request, lambda order: _visit(call, order, goal))


@declare(BETWEEN_WORKERS)
def decide_here(
    call: Call, request: Request, version: int, tried: list[Attempt], source: Name | None = None
) -> Json:
    goal = Goal.of(request, source)
    return step(call, request, version, lambda order, at: _attempt(call, order, goal, at, tried))


def _visit(call: Call, order: Order, goal: Goal) -> Json:
    core = call.core
    tried: list[Attempt] = []
    for aggregate in order.route.aggregates:
        if core.serves(aggregate):
            outcome = _attempt(call, order, goal, aggregate, tried)
        else:
            outcome = order.forward(call, aggregate, "decide_here", tried=tried, source=goal.source)
        if "answer" in outcome:
            return dict(outcome["answer"])
        tried.append(outcome["refused"])

    way_out = "; a move that names an aggregate leaves the lease"
    remark = way_out if goal.source and order.request.lease else ""
    raise recorded_refusal(call, order, goal.call_name, tried, remark)


def _attempt(call: Call, order: Order, goal: Goal, aggregate: str, tried: list[Attempt]) -> Json:
    """Choose from memory, then lock the ledger and choose again only if the choice went stale."""
    replica = call.core.replica
    with call.core.lock:
        chosen = None
        # Workers want the same best host, so in a contest a choice before the lock is wasted.
        if (
            goal.source
            or aggregate not in replica.contested
            or not _is_quick(call, order, aggregate)
        ):
            chosen = _choose(call, order, goal, aggregate)
            if not isinstance(chosen, _Chosen):
                return {"refused": chosen}
        source = replica.claims[goal.source] if goal.source else None
        with call.transaction() as transaction:
            order.check_policy(replica.table)
            if (
                not isinstance(chosen, _Chosen)
                or _is_stale(chosen, source, order, replica, transaction.touched)
                or (not source and any(map(replica.claims_of, chosen.new)))
            ):
                if chosen:
                    call.core.meter.count("conflicts")
                chosen = _choose(call, order, goal, aggregate)
                if not isinstance(chosen, _Chosen):
                    return {"refused": chosen}
            if chosen.new:
                transaction.changes.claimed += [claim for claim, _ in chosen.new.values()]
                if source:
                    moving = replace(replica.claims[source.id].activated(), move="source")
                    transaction.changes.amended.append(moving)
                record = _record(call, goal, tried, aggregate, chosen)
                replica.decisions(transaction.session).add(record, chosen.choices)
    if chosen.new:
        count_placed(call, goal.call_name)
    for claim, _ in chosen.new.values():
        verb = "moves" if source else "goes"
        LOG.info("Instance %s %s to %s in %s", claim.instance_uuid, verb, claim.host, aggregate)
    return {"answer": _answer(chosen.held | chosen.new, goal.fingerprints)}


def _is_quick(call: Call, order: Order, aggregate: str) -> bool:
    """Whether a request has no long search or plan, which other workers would have to wait for."""
    table, (first, *others) = call.core.replica.table, order.instances
    order.check_policy(table)
    if others or first.lease or not first.needs(table.countable).is_plain:
        return False
    return not call.core.stacks.serving(table.policy, aggregate, first.hints).asks_host_by_host


def _is_stale(
    chosen: _Chosen, source: Claim | None, order: Order, replica: Replica, touched: set[str]
) -> bool:
    """Whether others have changed a host or a pool that was chosen, or one with a group member."""
    if not touched:
        return False
    claims = [source, *(claim for claim, _ in (chosen.held | chosen.new).values())]
    places = [claim.places for claim in claims if claim]
    members = hosts_of_members(replica.table, order.instances[0])
    return not all(map(touched.isdisjoint, (*places, members)))


def _choose(call: Call, order: Order, goal: Goal, aggregate: str) -> _Chosen | Attempt:
    core, replica = call.core, call.core.replica
    with order.search(replica.book, core.stacks, aggregate, core.draw) as (search, instances):
        held = goal.held(replica)
        waiting = [instance for instance in instances if instance.uuid not in held]
        check_ids(replica.table, waiting)
        own = [replica.claims[goal.source]] if goal.source else []
        if own:
            waiting = [leaving(instance, own[0]) for instance in waiting]
        booked = None if own else as_booked(replica.book, search, waiting)
        planned = booked or plan(search, waiting, replica.settings.max_alternates, own)
        if planned.refusal:
            # Claims reach every worker's mix through the ledger. A refusal reaches only this one's.
            replica.table.mixes[aggregate].note(waiting[0].uuid, {"": waiting[0].demand})
            return refused_attempt(search, aggregate, waiting, planned.refusal, own)

    # What was promised, or runs already, may be older than these checks.
    if not (booked or (own and keeps_its_size(instances[0], own[0]))):
        check_gets_its_devices(search, aggregate, instances)
    warnings = tuple(without_effect(search, aggregate, instances))
    if own:
        warnings += tuple(given_up(instances[0], own[0]))
    chosen, texts = _Chosen(search, held, {}, {}), dict[str, str]()
    offered = offers(search, planned.placements) if instances[0].mirrored else None
    for at, placement in enumerate(planned.placements):
        instance = placement.instance
        fingerprint = goal.fingerprints[instance.uuid]
        origin = Origin(instance, fingerprint, placement.alternates, placement.hints, warnings)
        if offered:
            alternates = tuple(offer.host for offer in offered[at][1:])
            origin = replace(origin, alternates=alternates, offers=offered[at])
        claim = pending_claim(replica, placement, aggregate, origin, texts)
        chosen.new[instance.uuid] = as_destination(claim) if own else claim, origin
        chosen.choices[instance.uuid] = placement.choice
    return chosen


def _record(
    call: Call, goal: Goal, tried: list[Attempt], aggregate: str, chosen: _Chosen
) -> Decision:
    origins = [origin for _, origin in chosen.new.values()]
    return new_decision(
        call,
        goal.call_name,
        origins[0].instance.project_id,
        goal.request,
        tried=tried,
        aggregate=aggregate,
        stack=chosen.search.stack.name,
        draw=chosen.search.draw,
        hints=worst([origin.hints for origin in origins]),
        warnings=origins[0].warnings,
    )


def _answer(held: Held, instances: Iterable[str]) -> Json:
    claims = [held[uuid] for uuid in instances]
    return {
        "selections": [selection(*claim) for claim in claims],
        "hints": worst([origin.hints for _, origin in claims]),
        "warnings": list(claims[0][1].warnings),
    }
