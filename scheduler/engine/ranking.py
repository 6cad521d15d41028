"""The hosts that can take one instance, best first.

Columns decide who is a candidate, and the scores. Fitting a tree and per-host plugins cost far
more, so they are tried from the best candidate down, only until enough hosts have passed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from scheduler.engine import conditions
from scheduler.engine.columns import Mask, Numbers, Rows
from scheduler.engine.fitting.bounds import ARRANGEMENT, TRAITS
from scheduler.engine.fitting.fitter import Fitter
from scheduler.engine.groups import Standing
from scheduler.engine.hints import MISSED
from scheduler.engine.host import Host
from scheduler.engine.plugins import Check
from scheduler.engine.stack import Stack
from scheduler.engine.table import HostTable
from scheduler.engine.ties import draw_lots
from scheduler.errors import InvalidRequest
from scheduler.model.needs import Needs
from scheduler.model.request import Instance
from scheduler.model.translation import needs_of

CAPACITY = "capacity"
GROUP = "group"
STRICT_HINTS = "strict_hints"


class Constraint(NamedTuple):
    #: A plugin, or one of the conditions of every stack.
    by: str
    subject: str = ""

    def __str__(self) -> str:
        return f"{self.by}: {self.subject}" if self.subject else self.by


@dataclass(frozen=True, slots=True)
class Search:
    """Where to look for hosts, and by what rules."""

    table: HostTable
    stack: Stack
    scope: Mask
    #: Settles ties. The same draw gives the same order.
    draw: str
    fitter: Fitter
    #: A constraint to do without, to learn whether it is all that stands in the way.
    waived: Constraint | None = None
    #: Hosts that need fewer classes from pools come first, whatever their scores.
    spares_pools: bool = False

    def within(self, hosts: Mask) -> "Search":
        return replace(self, scope=self.scope & hosts)

    def only(self, host: str) -> "Search":
        return self.within(self.table.named([host]))

    def needs_of(self, instance: Instance) -> Needs:
        try:
            needs = needs_of(instance.flavor, instance.query, self.table.countable)
        except ValueError as problem:
            # It was placed before the spec had a meaning, or under other countable_capabilities.
            raise InvalidRequest(f"instance {instance.uuid!r}: {problem}") from None
        if self.waived == Constraint(TRAITS):
            return needs.without_traits
        if self.waived == Constraint(CAPACITY, ARRANGEMENT):
            return needs.without_arrangement
        if self.waived and self.waived.by == CAPACITY:
            return needs.without_class(self.waived.subject)
        return needs


class Candidate(NamedTuple):
    host: Host
    score: float
    position: int


class Veto(NamedTuple):
    host: Host
    constraint: Constraint
    why: str
    #: How far the host is from passing, from 0 to 1.
    shortfall: float = 1


class Ranking:
    """Valid until the table changes."""

    def __init__(self, search: Search, instance: Instance) -> None:
        table, stack = search.table, search.stack
        self.search, self.instance = search, instance
        self.needs = search.needs_of(instance)
        self.standing = Standing(table, instance, instance.group) if instance.group else None
        self._totals = self._named(
            *conditions.eligibility(table, instance),
            *((GROUP, check) for check in (self.standing.checks() if self.standing else ())),
            *stack.checks(table, instance),
            *((TRAITS, check) for check in conditions.traits(table, self.needs)),
            *((CAPACITY, check) for check in stack.room(table, self.needs.totals)),
        )
        # These are a part of fitting, so like it they change no score.
        pieces = () if stack.takes_whole_hosts else conditions.pieces(table, self.needs)
        self._pieces = self._named(*((CAPACITY, check) for check in pieces))
        self.checks = self._totals + self._pieces
        #: The candidates that `best` has turned down so far.
        self.vetoes: list[Veto] = []
        self._rows: Rows = np.empty(0, np.intp)
        self._shares: dict[str, Numbers] = {}
        self._scores: Numbers = np.empty(0)

    def passing(self) -> Mask:
        """The hosts that pass the column filters and have the totals."""
        passing = self.search.scope.copy()
        for _, check in self._totals:
            passing &= check.passes
        return passing

    def in_order(self) -> Iterator[int]:
        """The rows that pass every column, in the order in which they would be tried."""
        return (int(self._rows[position]) for position in self._positions())

    def best(self) -> Iterator[Candidate]:
        """The hosts that pass everything, in the driver's order."""
        hosts = self.search.table.hosts
        for position in self._positions():
            host = hosts[self._rows[position]]
            if veto := next(self._vetoes(host), None):
                self.vetoes.append(veto)
            else:
                yield Candidate(host, float(self._scores[position]), position)

    def shares(self, candidate: Candidate) -> dict[str, float]:
        """What each weigher added to its score."""
        # Adding 0 turns -0.0 into 0.0.
        return {name: float(of[candidate.position]) + 0 for name, of in self._shares.items()}

    def objections(self, host: Host) -> Iterator[Veto]:
        """The vetoes of a host other than for its tree."""
        search, instance = self.search, self.instance
        for plugin in search.stack.vetoes(host, instance):
            if Constraint(plugin) != search.waived:
                yield Veto(host, Constraint(plugin), f"turned down by {plugin}")
        if instance.strict_hints:
            for hint, outcome in search.stack.outcomes(search.table, host, instance).items():
                if outcome == MISSED and Constraint(STRICT_HINTS, hint) != search.waived:
                    yield Veto(host, Constraint(STRICT_HINTS, hint), f"missing the hint {hint!r}")

    def _vetoes(self, host: Host) -> Iterator[Veto]:
        if misfit := self.search.fitter.misfit(host, self.needs):
            subject, why, shortfall = misfit
            constraint = Constraint(TRAITS) if subject == TRAITS else Constraint(CAPACITY, subject)
            yield Veto(host, constraint, why, shortfall)
        yield from self.objections(host)

    def _named(self, *checks: tuple[str, Check]) -> list[tuple[Constraint, Check]]:
        named = ((Constraint(by, check.subject), check) for by, check in checks)
        return [pair for pair in named if pair[0] != self.search.waived]

    def _positions(self) -> Iterator[int]:
        """Scores the passing rows, and gives positions among them."""
        table, stack, instance = self.search.table, self.search.stack, self.instance
        passing = self.passing()
        rows = self._rows = np.flatnonzero(passing)
        for _, check in self._pieces:
            passing &= check.passes
        if not passing.any():
            return
        self._shares = stack.shares(table, rows, instance)
        scores = self._scores = sum(self._shares.values(), np.zeros(len(rows)))
        lots = draw_lots(table, rows, f"{self.search.draw} {instance.index}")
        for tier in self._tiers(passing):
            at = np.arange(len(rows))[tier]
            tried = []
            for turn in stack.turns(table, rows[tier], scores[tier], lots[tier], instance):
                tried.append(turn)
                yield int(at[turn])
            driver = Constraint(stack.driver.name)
            for row in np.delete(rows[tier], tried):
                self.vetoes.append(Veto(table.hosts[row], driver, f"left out by {driver}"))

    def _tiers(self, passing: Mask) -> Iterable[Mask | slice]:
        """Parts of the scored rows. The driver sees one only when those before it are used up."""
        tiers = self.standing.tiers() if self.standing else None
        if self.search.spares_pools:
            totals, free = self.needs.totals, self.search.table.free
            lacking = np.zeros(len(passing))
            for name, amount in totals.items():
                lacking += free(name) < amount
            tiers = lacking if tiers is None else tiers * (len(totals) + 1) + lacking
        if tiers is None:
            return [passing.take(self._rows) if self._pieces else slice(None)]
        tiers, passing = tiers.take(self._rows), passing.take(self._rows)
        return (passing & (tiers == tier) for tier in np.unique(tiers[passing]))
