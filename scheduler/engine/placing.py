"""Places the instances of a request one after another, each seeing those before it."""

import contextlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from scheduler.engine import funnel
from scheduler.engine.funnel import Rejection
from scheduler.engine.ranking import STRICT_HINTS, Candidate, Ranking, Search
from scheduler.errors import SchedulerError
from scheduler.model.amounts import Allocations, size_of
from scheduler.model.claim import Claim
from scheduler.model.decision import Choice, Leader, NearestMiss, Stage
from scheduler.model.parsing import suggest
from scheduler.model.request import Instance


@dataclass(frozen=True, slots=True)
class Placement:
    instance: Instance
    host: str
    allocations: Allocations
    whole: bool
    alternates: tuple[str, ...]
    hints: dict[str, str]
    choice: Choice

    def trial(self) -> Claim:
        """A claim that holds this room in the table, though not in the ledger."""
        instance = self.instance
        return Claim(
            id=f"trial of {instance.uuid}",
            instance_uuid=instance.uuid,
            host=self.host,
            allocations=self.allocations,
            state="trial",
            project_id=instance.project_id,
            whole=self.whole,
            group_name=instance.group.name if instance.group else None,
        )


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why the next instance found no host."""

    text: str
    #: It is `strict_hints` that refuses.
    for_hints: bool
    funnel: list[Stage] = field(default_factory=list)
    near_misses: list[Rejection] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Plan:
    placements: list[Placement]
    refusal: Refusal | None = None


def plan(
    search: Search, instances: Sequence[Instance], alternates: int, own: Collection[Claim] = ()
) -> Plan:
    """Choose hosts, leaving the table as it was. No instance competes with its `own` claims."""
    table = search.table
    if instances and (ignored := _ignored_hints(search, instances[0])):
        return Plan([], Refusal(ignored, for_hints=True))
    if instances and (change := _change_of_kind(search, instances[0], own)):
        return Plan([], Refusal(change, for_hints=False))
    placements: list[Placement] = []
    trials: list[Claim] = []
    held = {path for claim in own for path in claim.allocations}
    with table.without(own):
        try:
            for instance in sorted(instances, key=lambda one: size_of(one.demand), reverse=True):
                if placements:
                    trials.append(placements[-1].trial())
                    table.change_claims(put=trials[-1:])
                ranking = Ranking(search, instance)
                leaders = list(itertools.islice(ranking.best(), 1 + alternates))
                if not leaders:
                    return Plan(placements, _refusal(ranking, len(placements), instances))
                placements.append(_placement(ranking, leaders, held))
            return Plan(placements)
        finally:
            table.change_claims(drop=trials)


def nearest_miss(
    search: Search, instances: Sequence[Instance], refusal: Refusal, own: Collection[Claim] = ()
) -> NearestMiss | None:
    """The one constraint without which all of the request would fit, if there is one."""
    for miss in refusal.near_misses:
        # This shows plugins hosts that they would never have seen, and must not fail the call.
        with contextlib.suppress(SchedulerError):
            if proven := _proven(replace(search, waived=miss.constraint), instances, own, miss):
                return NearestMiss(relax=str(miss.constraint), host=proven.host, why=proven.why)
    return None


def _proven(
    relaxed: Search, instances: Sequence[Instance], own: Collection[Claim], miss: Rejection
) -> Rejection | None:
    """A host that only the waived constraint stops, if the request fits without it."""
    is_single = len(instances) == 1
    if is_single and not plan(relaxed.only(miss.host), instances, 0, own).refusal:
        return miss
    # Another instance, a tree or a per-host plugin is in the way there. Elsewhere it may not be.
    chosen = plan(relaxed, instances, 0, own)
    if chosen.refusal or not is_single:
        return None if chosen.refusal else miss
    strict = replace(relaxed, waived=None).only(chosen.placements[0].host)
    refusal = plan(strict, instances, 0, own).refusal
    return refusal.near_misses[0] if refusal and refusal.near_misses else None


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
    is_whole = search.stack.driver.plugin.takes_whole_hosts
    if instance.leaves and not instance.aggregate and any(c.whole != is_whole for c in own):
        gives, has = ("whole hosts", "shares one") if is_whole else ("shares", "has a whole host")
        return f"it gives out {gives}, and the instance {has}"
    return None


def _placement(ranking: Ranking, leaders: list[Candidate], held: Collection[str]) -> Placement:
    stack, host = ranking.search.stack, leaders[0].host
    ranked = [Leader(host=c.host.name, score=c.score, shares=ranking.shares(c)) for c in leaders]
    return Placement(
        instance=ranking.instance,
        host=host.name,
        allocations=stack.allocate(host, ranking.demand, held),
        whole=stack.driver.plugin.takes_whole_hosts,
        alternates=tuple(leader.host.name for leader in leaders[1:]),
        hints=stack.outcomes(host, ranking.instance),
        choice=Choice(host=host.name, funnel=funnel.stages(ranking), ranked=ranked),
    )


def _refusal(ranking: Ranking, placed: int, instances: Sequence[Instance]) -> Refusal:
    text = funnel.causes(ranking)
    if len(instances) > 1:
        text = f"{placed} of {len(instances)} instances fit; for the next, {text}"
        if any(instance.flavor != instances[0].flavor for instance in instances):
            text += "; mixed instances go largest first, and another order might fit"
    for_hints = any(veto.constraint.by == STRICT_HINTS for veto in ranking.vetoes)
    return Refusal(text, for_hints, funnel.stages(ranking), funnel.near_misses(ranking))
