"""Sums up how a workload fared."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scheduler._replay.playback import Outcome
from scheduler._replay.workload import NodeSet, cpus

#: A shorter job counts as this long, or a few of them would make up the whole mean slowdown.
_SLOWDOWN_BOUND_S = 10


@dataclass(frozen=True, slots=True)
class Figures:
    """Each is None if no job counts towards it. Only best-effort jobs wait or are slowed."""

    utilisation_percent: float | None = None
    mean_wait: int | None = None
    p95_wait: int | None = None
    longest_wait: int | None = None
    mean_slowdown: float | None = None
    makespan: int | None = None


def figures_of(outcomes: Sequence[Outcome], site: Sequence[NodeSet]) -> Figures:
    if not (ran := [one for one in outcomes if one.ends]):
        return Figures()
    makespan = max(one.ends[-1] for one in ran) - min(one.job.arrival for one in ran)
    used = sum(cpus(one.job.nodes) * one.job.run_time for one in ran)
    utilisation = round(100 * used / (cpus(site) * makespan), 2) if cpus(site) else None
    if not (queued := [one for one in ran if one.job.start is None]):
        return Figures(utilisation, makespan=makespan)
    waits = sorted(one.starts[0] - one.job.arrival for one in queued)
    return Figures(
        utilisation_percent=utilisation,
        mean_wait=round(statistics.mean(waits)),
        p95_wait=waits[math.ceil(len(waits) * 95 / 100) - 1],
        longest_wait=waits[-1],
        mean_slowdown=round(statistics.mean(map(_bounded_slowdown, queued)), 2),
        makespan=makespan,
    )


def _bounded_slowdown(outcome: Outcome) -> float:
    job = outcome.job
    return max(1, (outcome.ends[-1] - job.arrival) / max(job.run_time, _SLOWDOWN_BOUND_S))
