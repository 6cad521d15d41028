"""The hosts that can take one instance, best first, and why the others cannot.

Columns decide who is a candidate, and the scores. Fitting a tree and per-host plugins cost far
more, so they are tried from the best candidate down, only until enough hosts have passed.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from scheduler.engine import conditions
from scheduler.engine.columns import Mask, Numbers, Rows
from scheduler.engine.fitting import misfit
from scheduler.engine.host import Host
from scheduler.engine.plugins import Check
from scheduler.engine.stack import Stack
from scheduler.engine.table import HostTable
from scheduler.model.amounts import units
from scheduler.model.request import Instance

# Scanning for the best is cheaper than sorting, up to about this many times.
_SCANS = 8


class Rejection(NamedTuple):
    host: str
    by: str
    why: str


class Ranking:
    """Valid until the table changes."""

    def __init__(self, table: HostTable, stack: Stack, scope: Mask, instance: Instance) -> None:
        self._table, self._stack, self._scope, self._instance = table, stack, scope, instance
        self._vetoed: list[Rejection] = []
        self._checks = [
            *conditions.eligibility(table, instance),
            *stack.checks(table, instance),
            *conditions.room(table, instance),
        ]

    def best(self) -> Iterator[tuple[Host, float]]:
        """The hosts that pass everything, with their scores. Ties go by name."""
        passing = self._scope.copy()
        for _, check in self._checks:
            passing &= check.passes
        rows = self._table.rows(passing)
        scores = self._stack.scores(self._table, rows, self._instance)
        for position in _descending(scores):
            host = self._table.hosts[rows[position]]
            if rejection := self._veto(host):
                self._vetoed.append(rejection)
            else:
                yield host, float(scores[position])

    def rejections(self) -> Iterator[Rejection]:
        """Each host's first failure, the nearest misses first. Run `best` before this."""
        yield from self._vetoed
        for by, check, rows in reversed(self._failures()):
            for row in rows:
                host = self._table.hosts[row]
                yield Rejection(host.name, by, check.why(host))

    def causes(self) -> str:
        """The rejections counted by cause, with no host named. Run `best` before this."""
        counts: Counter[str] = Counter()
        for _, check, rows in self._failures():
            counts[check.cause(rows)] += len(rows)
        counts.update(rejection.why for rejection in self._vetoed)
        total = np.count_nonzero(self._scope)
        if not total:
            return "it has no hosts"
        causes = ", ".join(f"{count} {cause}" for cause, count in counts.items())
        return f"of {total} host{'s' if total > 1 else ''}, {causes}"

    def _failures(self) -> list[tuple[str, Check, Rows]]:
        left = self._scope.copy()
        failures = []
        for by, check in self._checks:
            failing = left & ~check.passes
            if failing.any():
                failures.append((by, check, self._table.rows(failing)))
                left &= check.passes
        return failures

    def _veto(self, host: Host) -> Rejection | None:
        demand = self._instance.demand
        if name := misfit(host, demand):
            why = f"with enough {name} in total, but not in pieces that make {units(demand[name])}"
            return Rejection(host.name, conditions.CAPACITY, why)
        if plugin := self._stack.veto(host, self._instance):
            return Rejection(host.name, plugin, f"turned down by {plugin}")
        return None


def _descending(scores: Numbers) -> Iterator[int]:
    left = scores.copy()
    for _ in range(min(_SCANS, len(scores))):
        best = int(left.argmax())
        left[best] = -np.inf
        yield best
    yield from np.argsort(-scores, kind="stable")[_SCANS:].tolist()
