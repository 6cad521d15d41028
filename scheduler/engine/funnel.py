"""Tells why hosts dropped out of a ranking. Of the vetoes, it knows those that were reached."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from scheduler.engine.columns import Rows
from scheduler.engine.plugins import Check
from scheduler.engine.ranking import Constraint, Ranking, Veto
from scheduler.model.decision import Stage


class Rejection(NamedTuple):
    host: str
    constraint: Constraint
    why: str


def stages(ranking: Ranking) -> list[Stage]:
    """How many hosts each constraint dropped, of those that were left when its turn came."""
    left = ranking.search.scope.copy()
    count = int(np.count_nonzero(left))
    funnel = [Stage(stage="aggregate", dropped=0, left=count)]

    def note(constraint: Constraint, dropped: int) -> None:
        left = funnel[-1]["left"] - dropped
        funnel.append(Stage(stage=str(constraint), dropped=dropped, left=left))

    for constraint, check in ranking.checks:
        left &= check.passes
        note(constraint, funnel[-1]["left"] - int(np.count_nonzero(left)))
    for constraint, dropped in Counter(veto.constraint for veto in ranking.vetoes).items():
        note(constraint, dropped)
    return funnel


def rejections(ranking: Ranking) -> Iterator[Rejection]:
    """Each host's first failure, those that got furthest first."""
    for veto in ranking.vetoes:
        yield Rejection(veto.host.name, veto.constraint, veto.why)
    for constraint, check, rows in reversed(_failures(ranking)):
        for row in rows:
            yield _rejection(ranking, constraint, check, row)


def causes(ranking: Ranking) -> str:
    """The rejections counted by cause, with no host named."""
    filters = {part.name for part in ranking.search.stack.filters}
    counts: Counter[str] = Counter()
    for (by, _), check, rows in _failures(ranking):
        counts[check.cause_for(rows) + (f" ({by})" if by in filters else "")] += len(rows)
    for closest, count in _by_constraint(ranking.vetoes):
        counts[closest.why] += count
    total = np.count_nonzero(ranking.search.scope)
    if not total:
        return "it has no hosts"
    listed = ", ".join(f"{count} {cause}" for cause, count in counts.items())
    return f"of {total} host{'s' if total > 1 else ''}, {listed}"


def near_misses(ranking: Ranking) -> list[Rejection]:
    """For each constraint that alone stops some host, the host that comes closest; nearest first.

    A small shortfall is nearest. Among the rest, the constraint that stops more hosts is nearer.
    """
    misses: list[tuple[float, int, Rejection]] = []
    for (host, constraint, why, shortfall), count in _by_constraint(ranking.vetoes):
        misses.append((shortfall, -count, Rejection(host.name, constraint, why)))
    failures = np.zeros(len(ranking.search.scope), np.intp)
    for _, check in ranking.checks:
        failures += ~check.passes
    fails_once = ranking.search.scope & (failures == 1)
    for constraint, check in ranking.checks:
        if len(rows := ranking.search.table.rows(fails_once & ~check.passes)):
            shortfalls = check.shortfall(rows) if check.shortfall else np.ones(1)
            closest = _rejection(ranking, constraint, check, rows[shortfalls.argmin()])
            misses.append((float(shortfalls.min()), -len(rows), closest))
    return [miss for *_, miss in sorted(misses)]


def _by_constraint(vetoes: list[Veto]) -> list[tuple[Veto, int]]:
    """For each constraint, the veto of the host that came closest, and how many there were."""
    alike: dict[Constraint, list[Veto]] = {}
    for veto in vetoes:
        alike.setdefault(veto.constraint, []).append(veto)
    return [(min(some, key=lambda veto: veto.shortfall), len(some)) for some in alike.values()]


def _rejection(ranking: Ranking, constraint: Constraint, check: Check, row: int) -> Rejection:
    host = ranking.search.table.hosts[row]
    why = check.why(host) if check.why else check.cause_for(np.array([row]))
    return Rejection(host.name, constraint, why)


def _failures(ranking: Ranking) -> list[tuple[Constraint, Check, Rows]]:
    left = ranking.search.scope.copy()
    failures = []
    for constraint, check in ranking.checks:
        failing = left & ~check.passes
        if failing.any():
            failures.append((constraint, check, ranking.search.table.rows(failing)))
            left &= check.passes
    return failures
