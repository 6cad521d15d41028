"""Places instances one after another, each seeing those before it."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from scheduler._engine.choosing import funnel
from scheduler._engine.choosing.placement import Placement, Plan, Refusal
from scheduler._engine.choosing.ranking import Candidate, Ranking
from scheduler._engine.choosing.search import CAPACITY, STRICT_HINTS, Constraint, Search
from scheduler._engine.fitting.bounds import Misfit
from scheduler._engine.fitting.fitter import UNDECIDED
from scheduler._engine.fleet.host import Host
from scheduler._model.amounts import Allocations
from scheduler._model.decision import Choice
from scheduler._model.request import Instance, are_alike
from scheduler._model.results import Leader


def in_turn(
    search: Search, instances: Sequence[Instance], alternates: int, held: Collection[str]
) -> Plan:
    """An instance stays on the paths `held`, where they will do."""
    planned = _Turns(search, alternates, held).place_all(instances)
    if not planned.refusal or len(instances) == 1:
        return planned
    remark = ""
    if not are_alike(instances):
        remark = "; mixed instances go largest first, and another order might fit"
    if _may_have_wasted_a_pool(search, instances, planned):
        sparing = _Turns(replace(search, spares_pools=True), alternates, held).place_all(instances)
        if not sparing.refusal:
            return sparing
        remark = remark or "; instances draw on pools in turn, and other choices might fit"
    fit = f"{len(planned.placements)} of {len(instances)} instances fit"
    text = f"{fit}; for the next, {planned.refusal.text}{remark}"
    return replace(planned, refusal=replace(planned.refusal, text=text))


class _Turns:
    def __init__(self, search: Search, alternates: int, held: Collection[str]) -> None:
        self.search = search
        self.placements: list[Placement] = []
        self._alternates = alternates
        self._held = held
        #: How many of the placements hold their room in the table. The last need not.
        self._entered = 0
        self._last: Ranking | None = None

    def place_all(self, instances: Sequence[Instance]) -> Plan:
        if instances[1:]:
            self.search = self.search.on(self.search.table.overlay())
        for instance in instances:
            self._enter()
            if refusal := self._place(instance):
                return Plan(self.placements, refusal)
        group = instances[0].group
        if group and not (group.attracts or group.is_soft) and self._alternates:
            self._renew_alternates()
        return Plan(self.placements)

    def _enter(self) -> None:
        new, self._entered = self.placements[self._entered :], len(self.placements)
        if new:
            self.search.table.pause()
            self.search.table.change_claims(put=[placement.trial() for placement in new])

    def _place(self, instance: Instance) -> Refusal | None:
        ranking, leaders = self._rank(instance)
        is_doubtful = False
        if not leaders and (crowded := self._crowded_hosts(ranking)):
            for host in crowded:
                if not (misfit := self._make_room(host, instance)):
                    break
                is_doubtful |= misfit is UNDECIDED
            ranking, leaders = self._rank(instance)
        if not leaders:
            return _refusal(ranking, is_doubtful)
        self.placements.append(self._placement(ranking, leaders))
        return None

    def _renew_alternates(self) -> None:
        """Later members of an anti-affinity group have closed the hosts that came next."""
        for at, placement in enumerate(self.placements[:-1]):
            self._enter()
            self.search.table.pause()
            search = self.search.on(self.search.table.without([placement.trial()]))
            hosts = (one.host.name for one in Ranking(search, placement.instance).best())
            others = itertools.islice(filter(placement.host.__ne__, hosts), self._alternates)
            self.placements[at] = replace(placement, alternates=tuple(others))

    def _rank(self, instance: Instance) -> tuple[Ranking, list[Candidate]]:
        ranking = self._last = Ranking(self.search, instance, self._last)
        return ranking, list(itertools.islice(ranking.best(), 1 + self._alternates))

    def _crowded_hosts(self, ranking: Ranking) -> list[Host]:
        """Those that refuse only for their trees, which this request's earlier instances are in."""
        table = self.search.table
        if not self.placements or self.search.stack.takes_whole_hosts:
            return []
        rows = table.rows(ranking.passing & table.named(one.host for one in self.placements))
        hosts = (table.hosts[row] for row in rows)
        return [host for host in hosts if not any(ranking.objections(host))]

    def _make_room(self, host: Host, instance: Instance) -> Misfit | None:
        """Fit the instances on a host afresh, in a way that leaves room for one more."""
        search, placements = self.search, self.placements
        there = [at for at, placement in enumerate(placements) if placement.host == host.name]
        needs = [
            search.needs_of(one) for one in (*(placements[at].instance for at in there), instance)
        ]
        cleared = search.table.without([placements[at].trial() for at in there])
        ways = search.fitter.on(cleared).allocate_jointly(cleared.hosts[cleared.row(host)], needs)
        if isinstance(ways, Misfit):
            return ways
        for at, allocations in zip(there, ways, strict=False):
            placements[at] = replace(placements[at], allocations=allocations)
        search.table.change_claims(put=[placements[at].trial() for at in there])
        return None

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
        if not favoured or favoured.isdisjoint(host.paths):
            favoured.update(stack.favoured(table, host, ranking.instance))
        allocations = self.search.fitter.allocate(host, ranking.needs, favoured)
        if not stack.takes_whole_hosts:
            return allocations
        own = host.paths
        pooled = {path: some for path, some in allocations.items() if path not in own}
        return host.everything() | pooled


def _refusal(ranking: Ranking, is_doubtful: bool) -> Refusal:
    stopped_by = {veto.constraint for veto in ranking.vetoes}
    is_doubtful |= Constraint(CAPACITY, UNDECIDED.subject) in stopped_by
    for_hints = any(constraint.by == STRICT_HINTS for constraint in stopped_by)
    stages, misses = funnel.stages(ranking), funnel.near_misses(ranking)
    return Refusal(funnel.causes(ranking), for_hints, stages, misses, is_doubtful)


def _may_have_wasted_a_pool(search: Search, instances: Sequence[Instance], failed: Plan) -> bool:
    """Whether an instance drew on a pool, although there is enough of everything in total."""
    if not any(placement.trial().pools for placement in failed.placements):
        return False
    table, wanted = search.table, Counter[str]()
    for instance in instances:
        wanted.update(search.needs_of(instance).totals)
    anywhere = search.scope | table.named(pool.name for pool in table.pools_in(None))
    return all(table.free(name)[anywhere].sum() >= amount for name, amount in wanted.items())
