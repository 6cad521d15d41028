"""Chooses hosts for all the instances of a request, or says why not."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from scheduler._engine.choosing.funnel import Rejection
from scheduler._engine.choosing.gathering import Gathering
from scheduler._engine.choosing.groups import check_same_rule
from scheduler._engine.choosing.placement import Plan, Refusal
from scheduler._engine.choosing.ranking import Ranking
from scheduler._engine.choosing.search import GROUP, Constraint, Search
from scheduler._engine.choosing.turns import in_turn
from scheduler._engine.fitting.budget import TOO_HARD
from scheduler._model.amounts import size_of
from scheduler._model.claim import Claim
from scheduler._model.input.parsing import suggest
from scheduler._model.request import Instance


def plan(
    search: Search, instances: Sequence[Instance], alternates: int, own: Collection[Claim] = ()
) -> Plan:
    """Choose hosts, leaving the table as it was. No instance competes with its `own` claims."""
    if not instances:
        return Plan([])
    if ignored := _ignored_hints(search, instances[0]):
        return Plan([], Refusal(ignored, for_hints=True))
    if change := _change_of_kind(search, instances[0], own):
        return Plan([], Refusal(change, for_hints=False))
    if len(instances) > 1:
        instances = sorted(instances, key=lambda one: size_of(one.demand), reverse=True)
    held = {path for claim in own for path in claim.allocations}
    if own:
        search = search.on(search.table.without(own))
    check_same_rule(search.table, instances[0])
    planned = _in_one_domain(search, instances, alternates)
    planned = planned or in_turn(search, instances, alternates, held)
    if planned.refusal and planned.refusal.is_doubtful:
        text = f"{planned.refusal.text}; {TOO_HARD}"
        return replace(planned, refusal=replace(planned.refusal, text=text))
    return planned


def goes_by_rank(instances: Sequence[Instance]) -> bool:
    """Whether the plan for a new request is just the first host of its ranking."""
    first = instances[0]
    return len(instances) == 1 and not (first.group or first.strict_hints or first.lease)


def _in_one_domain(search: Search, instances: Sequence[Instance], alternates: int) -> Plan | None:
    """For the first members of an affinity group, whose first host fixes the domain of them all."""
    group = instances[0].group
    if not (group and group.attracts and instances[1:]) or search.waived == Constraint(GROUP):
        return None
    ranking = Ranking(search, instances[0])
    if not (ranking.standing and ranking.standing.has_no_domain):
        return None
    gathering = Gathering(ranking, ranking.standing.domains, instances)
    best, is_doubtful = None, False
    for domain in gathering.domains(at_least_one=not group.is_soft):
        planned = in_turn(search.within(domain), instances, alternates, ())
        if not planned.refusal:
            return planned
        is_doubtful |= planned.refusal.is_doubtful
        if not best or len(planned.placements) > len(best.placements):
            best = planned
        if not search.fitter.budget.placed_in_vain(len(planned.placements)):
            is_doubtful = True
            break
    if group.is_soft or not (best and best.refusal):
        return None
    text = f"no {group.level} holds all of group {group.name!r}; in the best, {best.refusal.text}"
    holds = f"its {group.level} holds {len(best.placements)} of the {len(instances)}"
    misses = [Rejection(one.host, Constraint(GROUP), holds) for one in best.placements[:1]]
    misses += best.refusal.near_misses
    refusal = replace(best.refusal, text=text, near_misses=misses, is_doubtful=is_doubtful)
    return Plan(best.placements, refusal)


def _ignored_hints(search: Search, instance: Instance) -> str | None:
    if not instance.strict_hints:
        return None
    known = {hint.name for hint in search.stack.hints}
    ignored = sorted(instance.hints.keys() - known)
    if not ignored:
        return None
    names = ", ".join(map(repr, ignored))
    return f"nothing reads the hint{'s' * (len(ignored) > 1)} {names}{suggest(ignored[0], known)}"


def _change_of_kind(search: Search, instance: Instance, own: Collection[Claim]) -> str | None:
    """A migration does not slip from metal onto a hypervisor, or back, unless it is sent there."""
    is_whole = search.stack.takes_whole_hosts
    if instance.leaves and not instance.aggregate and any(c.whole != is_whole for c in own):
        gives, has = ("whole hosts", "shares one") if is_whole else ("shares", "has a whole host")
        return f"it gives out {gives}, and the instance {has}"
    return None
