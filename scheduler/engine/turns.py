"""Places instances one after another, each seeing those before it."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from scheduler.engine import funnel
from scheduler.engine.fitting.bounds import Misfit
from scheduler.engine.fitting.fitter import UNDECIDED
from scheduler.engine.host import Host
from scheduler.engine.placement import Placement, Plan, Refusal
from scheduler.engine.pools import pools_of
from scheduler.engine.ranking import STRICT_HINTS, Candidate, Ranking, Search
from scheduler.model.amounts import Allocations
from scheduler.model.decision import Choice, Leader
from scheduler.model.request import Instance


def in_turn(
    search: Search, instances: Sequence[Instance], alternates: int, held: Collection[str]
) -> Plan:
    """Leaves the table as it was. An instance stays on the paths `held`, where they will do."""
    turns = _Turns(search, alternates, held)
    try:
        for instance in instances:
            if refusal := turns.place(instance):
                return Plan(turns.placements, _in_full(refusal, turns, instances))
        return Plan(turns.placements)
    finally:
        turns.withdraw()


class _Turns:
    def __init__(self, search: Search, alternates: int, held: Collection[str]) -> None:
        self.search = search
        self.placements: list[Placement] = []
        self._alternates = alternates
        self._held = held
        #: How many of the placements hold their room in the table. The last need not.
        self._entered = 0

    def place(self, instance: Instance) -> Refusal | None:
        new, self._entered = self.placements[self._entered :], len(self.placements)
        self.search.table.change_claims(put=[placement.trial() for placement in new])
        ranking, leaders = self._rank(instance)
        doubt = any(veto.why == UNDECIDED.why for veto in ranking.vetoes)
        if not leaders and (crowded := self._crowded_hosts(ranking)):
            for host in crowded:
                misfit = self._make_room(host, instance)
                # Only for identical instances is placing promised to be exact.
                doubt |= misfit is UNDECIDED and self._are_like(instance)
                if not misfit:
                    break
            ranking, leaders = self._rank(instance)
        if not leaders:
            return _refusal(ranking, doubt)
        self.placements.append(self._placement(ranking, leaders))
        return None

    def withdraw(self) -> None:
        entered = self.placements[: self._entered]
        self.search.table.change_claims(drop=[placement.trial() for placement in entered])

    def _rank(self, instance: Instance) -> tuple[Ranking, list[Candidate]]:
        ranking = Ranking(self.search, instance)
        return ranking, list(itertools.islice(ranking.best(), 1 + self._alternates))

    def _are_like(self, instance: Instance) -> bool:
        return all(one.instance.flavor == instance.flavor for one in self.placements)

    def _crowded_hosts(self, ranking: Ranking) -> list[Host]:
        """Those that refuse only for their trees, which this request's earlier instances are in."""
        table = self.search.table
        if not self.placements or self.search.stack.takes_whole_hosts:
            return []
        rows = table.rows(ranking.passing() & table.named(one.host for one in self.placements))
        hosts = (table.hosts[row] for row in rows)
        return [host for host in hosts if not any(ranking.objections(host))]

    def _make_room(self, host: Host, instance: Instance) -> Misfit | None:
        """Fit the instances on a host afresh, in a way that leaves room for one more."""
        search, placements = self.search, self.placements
        there = [at for at, placement in enumerate(placements) if placement.host == host.name]
        needs = [
            search.needs_of(one) for one in (*(placements[at].instance for at in there), instance)
        ]
        search.table.change_claims(drop=[placements[at].trial() for at in there])
        try:
            ways = search.fitter.allocate_together(host, needs)
            if isinstance(ways, Misfit):
                return ways
            for at, allocations in zip(there, ways, strict=False):
                placements[at] = replace(placements[at], allocations=allocations)
            return None
        finally:
            search.table.change_claims(put=[placements[at].trial() for at in there])

    def _placement(self, ranking: Ranking, leaders: list[Candidate]) -> Placement:
        table, stack, host = self.search.table, self.search.stack, leaders[0].host
        ranked = [
            Leader(host=c.host.name, score=c.score, shares=ranking.shares(c)) for c in leaders
        ]
        return Placement(
            instance=ranking.instance,
            host=host.name,
            allocations=self._allocations(ranking, host),
            whole=stack.takes_whole_hosts,
            alternates=tuple(leader.host.name for leader in leaders[1:]),
            hints=stack.outcomes(table, host, ranking.instance),
            choice=Choice(host=host.name, funnel=funnel.stages(ranking), ranked=ranked),
        )

    def _allocations(self, ranking: Ranking, host: Host) -> Allocations:
        table, stack, favoured = self.search.table, self.search.stack, set(self._held)
        if not favoured or favoured.isdisjoint(host.providers):
            favoured.update(stack.favoured(table, host, ranking.instance))
        allocations = self.search.fitter.allocate(host, ranking.needs, favoured)
        if not stack.takes_whole_hosts:
            return allocations
        pooled = {path: some for path, some in allocations.items() if path not in host.providers}
        return host.everything() | pooled


def _refusal(ranking: Ranking, is_doubtful: bool) -> Refusal:
    for_hints = any(veto.constraint.by == STRICT_HINTS for veto in ranking.vetoes)
    stages, misses = funnel.stages(ranking), funnel.near_misses(ranking)
    return Refusal(funnel.causes(ranking), for_hints, stages, misses, is_doubtful)


def _in_full(refusal: Refusal, turns: _Turns, instances: Sequence[Instance]) -> Refusal:
    if len(instances) == 1:
        return refusal
    text = (
        f"{len(turns.placements)} of {len(instances)} instances fit; for the next, {refusal.text}"
    )
    if any(instance.flavor != instances[0].flavor for instance in instances):
        text += "; mixed instances go largest first, and another order might fit"
    elif any(_had_a_choice_of_pools(turns.search, one) for one in turns.placements):
        text += "; instances choose among pools in turn, and other choices might fit"
    return replace(refusal, text=text)


def _had_a_choice_of_pools(search: Search, placement: Placement) -> bool:
    """Whether it took from a pool what it could also have had from another."""
    claim, table = placement.trial(), search.table
    classes = {name for pool in claim.pools for _, name, _ in claim.portion(pool).parts()}
    pools = pools_of(table, table.hosts[table.row_named(claim.host)]) if classes else []
    return any(sum(bool(pool.stocks_in(name)) for pool in pools) > 1 for name in classes)
