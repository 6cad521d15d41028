"""Fits needs into the table's hosts, for one request and within one budget."""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from scheduler.engine.columns import Recent
from scheduler.engine.fitting import bounds
from scheduler.engine.fitting.bounds import Misfit
from scheduler.engine.fitting.budget import Budget, OverBudget
from scheduler.engine.fitting.choosing import best_way
from scheduler.engine.fitting.forest import Tree, set_of
from scheduler.engine.fitting.puzzle import Puzzle
from scheduler.engine.fitting.search import TreeSearch, Way
from scheduler.engine.host import Host
from scheduler.engine.pools import pools_of
from scheduler.engine.table import HostTable
from scheduler.model.amounts import Allocations
from scheduler.model.needs import Needs, joined

#: The search was cut short, so that the host may or may not fit.
UNDECIDED = Misfit("search budget", "left undecided")

_ANSWERS_KEPT = 256


class _Fit(NamedTuple):
    search: TreeSearch
    way: Way


class Fitter:
    """With `whole_hosts`, a host offers all that it has, in pieces of any size."""

    def __init__(self, table: HostTable, whole_hosts: bool = False) -> None:
        self._table = table
        self._whole_hosts = whole_hosts
        self.budget = Budget()
        self._verdicts: Recent[_Fit | Misfit] = Recent(_ANSWERS_KEPT)
        self._misfits: Recent[Misfit] = Recent(_ANSWERS_KEPT)
        self._last_misfit: Misfit | None = None
        self._lists: Recent[list[Way]] = Recent(_ANSWERS_KEPT)

    def misfit(self, host: Host, needs: Needs) -> Misfit | None:
        if self._only_way(host, needs) is not None:
            return None
        hosts = self._with_pools(host, needs)
        # Hosts tend to refuse for one class, and to differ in those that they have plenty of.
        if self._last_misfit and (known := self._misfits.get(self._gist(hosts, needs))):
            return known
        if isinstance(verdict := self._verdict(hosts, needs), _Fit):
            return None
        self._last_misfit = verdict
        return self._misfits.fetch(self._gist(hosts, needs), lambda: verdict)

    def allocate(self, host: Host, needs: Needs, favoured: Collection[str] = ()) -> Allocations:
        """The best way on a host with no misfit, on the `favoured` paths as far as they will do."""
        if (allocations := self._only_way(host, needs)) is not None:
            return allocations
        hosts = self._with_pools(host, needs)
        fit, paths = self._verdict(hosts, needs), _paths(hosts)
        if fit is UNDECIDED:
            # The way has dropped out of the cache, and other hosts have used up the budget since.
            fit = Fitter(self._table, self._whole_hosts)._verdict(hosts, needs)
        assert isinstance(fit, _Fit), "the caller has asked for misfits"
        preferred = set_of(at for at, path in enumerate(paths) if path in favoured)
        return _allocations(best_way(*fit, preferred), paths)

    def allocate_jointly(self, host: Host, several: Sequence[Needs]) -> list[Allocations] | Misfit:
        """A way for each of several instances, all at once."""
        needs = joined(several)
        hosts = self._with_pools(host, needs)
        if isinstance(fit := self._verdict(hosts, needs), Misfit):
            return fit
        ways: list[Way] = [()] * len(several)
        for taking in best_way(*fit, 0):
            ways[needs.each[taking.need].owner] += (taking,)
        return [_allocations(way, _paths(hosts)) for way in ways]

    def candidates(self, anchor: Host, needs: Needs) -> Iterator[Allocations]:
        """Every distinct way around a host or a pool. Raises OverBudget."""
        hosts = self._with_pools(anchor, needs)
        trees, paths = self._trees(hosts, needs), _paths(hosts)
        if (ways := self._lists.get((needs, trees))) is not None:
            yield from (_allocations(way, paths) for way in ways)
            return
        self.budget.begin(len(paths), len(needs.each))
        puzzle, found = Puzzle(needs, trees), []
        if not any(bounds.misfits(puzzle)):
            for way in TreeSearch(puzzle, self.budget, lists_all=True).every():
                found.append(way)
                yield _allocations(way, paths)
        self._lists.fetch((needs, trees), lambda: found)

    def _only_way(self, host: Host, needs: Needs) -> Allocations | None:
        """The commonest case needs no search: each class has one provider, and that will do."""
        if not needs.is_plain or self._whole_hosts:
            return None
        allocations: Allocations = {}
        for need in needs.each:
            ((name, amount),) = need.amounts
            stocks = host.stocks_in(name)
            if (
                len(stocks) != 1
                or amount > (offer := stocks[0].offer).room
                or not offer.cuts(amount)
            ):
                return None
            allocations.setdefault(stocks[0].path, {})[name] = amount
        return None if len(self._with_pools(host, needs)) > 1 else allocations

    def _verdict(self, hosts: list[Host], needs: Needs) -> _Fit | Misfit:
        trees = self._trees(hosts, needs)
        return self._verdicts.fetch((needs, trees), lambda: self._solve(needs, trees))

    def _solve(self, needs: Needs, trees: tuple[Tree, ...]) -> _Fit | Misfit:
        try:
            self.budget.begin(sum(len(tree.outline) for tree in trees), len(needs.each))
            puzzle = Puzzle(needs, trees)
            if misfit := next(bounds.misfits(puzzle), None):
                return misfit
            search = TreeSearch(puzzle, self.budget)
            way = search.first()
            return bounds.without_a_way(puzzle) if way is None else _Fit(search, way)
        except OverBudget:
            return UNDECIDED

    def _gist(self, hosts: list[Host], needs: Needs) -> Hashable:
        """Their trees without what they have beyond the needs, but of the class last blamed."""
        blamed = self._last_misfit.subject if self._last_misfit else ""
        enough, trees = needs.totals | {blamed: math.inf}, self._trees(hosts, needs)
        providers = [
            (
                sketch[:3],
                *[(k, min(o.free, enough[k]), o[1:]) for k, o in sketch.offers if k in enough],
            )
            for tree in trees
            for sketch in tree.outline
        ]
        return needs, blamed, *(tree[1:] for tree in trees), *providers

    def _with_pools(self, host: Host, needs: Needs) -> list[Host]:
        return [host, *(pool for pool in pools_of(self._table, host) if _is_of_use(pool, needs))]

    def _trees(self, hosts: list[Host], needs: Needs) -> tuple[Tree, ...]:
        return tuple(
            Tree(
                host.outline(whole=self._whole_hosts and host is hosts[0]),
                self._table.aggregates_of(host) & needs.named_aggregates,
                host.name if host.name in needs.named_trees else None,
            )
            for host in hosts
        )


def _is_of_use(pool: Host, needs: Needs) -> bool:
    picks_any_provider = not all(need.amounts for need in needs.each)
    return picks_any_provider or any(name in needs.totals for _, name in pool.stocks)


def _paths(hosts: list[Host]) -> list[str]:
    return [path for host in hosts for path in host.providers]


def _allocations(way: Way, paths: list[str]) -> Allocations:
    allocations: Allocations = {}
    for _, at, name, amount in sorted(way, key=lambda taking: (taking.provider, taking.need)):
        amounts = allocations.setdefault(paths[at], {})
        amounts[name] = amounts.get(name, 0) + amount
    return allocations
