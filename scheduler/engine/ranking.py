"""The hosts that can take one instance, best first.

Columns decide who is a candidate, and the scores. Fitting a tree and per-host plugins cost far
more, so they are tried from the best candidate down, only until enough hosts have passed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from scheduler.engine import conditions
from scheduler.engine.columns import Mask, Numbers
from scheduler.engine.hints import MISSED
from scheduler.engine.host import Host
from scheduler.engine.plugins import Check
from scheduler.engine.stack import Stack
from scheduler.engine.table import HostTable
from scheduler.engine.ties import draw_lots
from scheduler.model.amounts import units
from scheduler.model.request import Instance

CAPACITY = "capacity"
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
    #: A constraint to do without, to learn whether it is all that stands in the way.
    waived: Constraint | None = None

    def only(self, host: str) -> "Search":
        return replace(self, scope=self.scope & self.table.named([host]))


class Candidate(NamedTuple):
    host: Host
    score: float
    position: int


class Veto(NamedTuple):
    host: Host
    constraint: Constraint
    why: str


class Ranking:
    """Valid until the table changes."""

    def __init__(self, search: Search, instance: Instance) -> None:
        table, stack, waived = search.table, search.stack, search.waived
        self.search, self.instance = search, instance
        self.demand = instance.demand
        if waived and waived.by == CAPACITY:
            self.demand = {name: n for name, n in self.demand.items() if name != waived.subject}
        checks = [
            *conditions.eligibility(table, instance),
            *stack.checks(table, instance),
            *((CAPACITY, check) for check in stack.room(table, self.demand)),
        ]
        self.checks: list[tuple[Constraint, Check]] = [
            (constraint, check)
            for by, check in checks
            if (constraint := Constraint(by, check.subject)) != waived
        ]
        #: The candidates that `best` has turned down so far.
        self.vetoes: list[Veto] = []
        self._shares: dict[str, Numbers] = {}

    def best(self) -> Iterator[Candidate]:
        """The hosts that pass everything, in the driver's order."""
        table, stack, instance = self.search.table, self.search.stack, self.instance
        passing = self.search.scope.copy()
        for _, check in self.checks:
            passing &= check.passes
        rows = np.flatnonzero(passing)
        if not len(rows):
            return
        self._shares = stack.shares(table, rows, instance)
        scores = sum(self._shares.values(), np.zeros(len(rows)))
        lots = draw_lots(table, rows, f"{self.search.draw} {instance.index}")
        tried = []
        for position in stack.turns(table, rows, scores, lots, instance):
            tried.append(position)
            host = table.hosts[rows[position]]
            if veto := self._veto(host):
                self.vetoes.append(veto)
            else:
                yield Candidate(host, float(scores[position]), position)
        driver = stack.driver.name
        for row in np.delete(rows, tried):
            self.vetoes.append(Veto(table.hosts[row], Constraint(driver), f"left out by {driver}"))

    def shares(self, candidate: Candidate) -> dict[str, float]:
        """What each weigher added to its score."""
        # Adding 0 turns -0.0 into 0.0.
        return {name: float(of[candidate.position]) + 0 for name, of in self._shares.items()}

    def _veto(self, host: Host) -> Veto | None:
        vetoes = self._vetoes(host)
        return next((veto for veto in vetoes if veto.constraint != self.search.waived), None)

    def _vetoes(self, host: Host) -> Iterator[Veto]:
        stack, instance = self.search.stack, self.instance
        if name := stack.misfit(host, self.demand):
            amount = units(self.demand[name])
            why = f"with enough {name} in total, but not in pieces that make {amount}"
            yield Veto(host, Constraint(CAPACITY, name), why)
        for plugin in stack.vetoes(host, instance):
            yield Veto(host, Constraint(plugin), f"turned down by {plugin}")
        for hint, outcome in (
            stack.outcomes(host, instance).items() if instance.strict_hints else ()
        ):
            if outcome == MISSED:
                yield Veto(host, Constraint(STRICT_HINTS, hint), f"missing the hint {hint!r}")
