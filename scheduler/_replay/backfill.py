"""Replays a workload of leases in one backfilling mode, and sums up how its jobs fared.

It runs on the simulated clock, and uses only the public calls, as the workload's users would.

Within one second, leases whose time is up end first, together. Then those that finish early end,
and then the newcomers arrive, each of these in the order of arrival.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from scheduler._model.policy import DEFAULT
from scheduler._model.request import MAX_INSTANCES
from scheduler._replay.lease_workload import Job, NodeSet, Workload, cpus, node_count
from scheduler._replay.request_traces import Json
from scheduler._simulation import Simulation
from scheduler.errors import NoValidHost, SchedulerError

_EVENTS_AT_ONCE = 1000

#: A shorter job counts as this long, or a few of them would make up the whole mean slowdown.
_SLOWDOWN_BOUND_S = 10


@dataclass(slots=True)
class Outcome:
    job: Job
    refusal: str | None = None
    #: The start that it was shown as it arrived, if any.
    promised: int | None = None
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    preemptions: int = 0

    @property
    def is_running(self) -> bool:
        return len(self.starts) > len(self.ends)

    def left(self, now: int) -> int:
        """The seconds that it has yet to run."""
        ran = sum(self.ends) - sum(self.starts) + (now if self.is_running else 0)
        return self.job.run_time - ran


def replay_leases(
    workload: Workload, backfill: str, options: Mapping[str, Any], progress: Callable[[float], None]
) -> list[Outcome]:
    """What became of each job, in the order of arrival. `options` are those of `[scheduler]`."""
    sizes = [nodes.amounts for nodes in workload.site for _ in range(nodes.size)]
    fleet = {
        "hosts": [{"name": f"node{n}", "inventory": dict(size)} for n, size in enumerate(sizes, 1)],
        "aggregates": {DEFAULT: {"backfill": backfill, "preemption": True}},
    }
    outcomes = [Outcome(job) for job in sorted(workload.jobs, key=lambda job: job.arrival)]
    with Simulation(fleet, **options) as simulation:
        _LeaseReplay(simulation, outcomes).run(progress)
    return outcomes


class _LeaseReplay:
    def __init__(self, simulation: Simulation, outcomes: list[Outcome]) -> None:
        self._simulation, self._zero = simulation, simulation.now
        self._total, self._arrivals = len(outcomes), deque(enumerate(outcomes))
        #: By the ids of their leases, in the order of arrival.
        self._live: dict[str, Outcome] = {}
        self._now = self._cursor = 0

    def run(self, progress: Callable[[float], None]) -> None:
        while self._arrivals or self._live:
            if not self._is_arrival_due():
                self._advance()
                self._end_those_done()
            while self._is_arrival_due():
                self._submit(*self._arrivals.popleft())
                self._read_events()
            progress(1 - (len(self._arrivals) + len(self._live)) / self._total)

    def _is_arrival_due(self) -> bool:
        return bool(self._arrivals) and self._arrivals[0][1].job.arrival <= self._now

    def _advance(self) -> None:
        moment = min((time for time in self._next_times() if time > self._now), default=None)
        if moment is None:
            stuck = next(iter(self._live.values())).job.name
            raise SchedulerError(f"job {stuck} waits, with no start in sight")
        self._simulation.advance(moment - self._now)
        self._now = moment
        self._read_events()

    def _next_times(self) -> Iterator[int]:
        """Every start is among them, or a job could be over before it was seen to run."""
        if self._arrivals:
            yield self._arrivals[0][1].job.arrival
        for outcome in self._live.values():
            if outcome.is_running:
                yield self._now + outcome.left(self._now)
            elif outcome.job.start is not None:
                yield outcome.job.start
        for lease in self._simulation.list_leases(state="queued"):
            if lease["start"]:
                yield self._seconds(lease["start"])

    def _submit(self, number: int, outcome: Outcome) -> None:
        job = outcome.job
        if node_count(job.nodes) > MAX_INSTANCES:
            outcome.refusal = f"a lease can have at most {MAX_INSTANCES:,} instances"
            return
        members = [{"flavor": _flavor(nodes)} for nodes in job.nodes for _ in range(nodes.size)]
        request = {"instances": members} if job.nodes[1:] else members[0] | {"count": len(members)}
        start = "best-effort" if job.start is None else f"+{job.start - self._now}"
        try:
            lease = self._simulation.create_lease(
                request, start, job.duration, job.preemptible, id=f"job-{number}"
            )
        except NoValidHost as refusal:
            outcome.refusal = self._in_trace_terms(refusal)
            return
        outcome.promised = self._seconds(lease["start"]) if lease["start"] else None
        self._live[lease["id"]] = outcome

    def _end_those_done(self) -> None:
        for lease_id, outcome in list(self._live.items()):
            if not outcome.left(self._now):
                self._finish(lease_id)
                self._simulation.end_lease(lease_id)
                self._read_events()

    def _finish(self, lease_id: str) -> None:
        if (outcome := self._live.pop(lease_id)).is_running:
            outcome.ends.append(self._now)

    def _read_events(self) -> None:
        while True:
            events = self._simulation.list_lease_events(after=self._cursor, limit=_EVENTS_AT_ONCE)
            for event in events:
                self._cursor = event["cursor"]
                self._record_event(event)
            if len(events) < _EVENTS_AT_ONCE:
                return

    def _record_event(self, event: Json) -> None:
        lease_id, at = event["lease"]["id"], self._seconds(event["at"])
        if not (outcome := self._live.get(lease_id)):
            return
        if event["type"] == "lease.end":
            self._finish(lease_id)
        elif not outcome.left(at):
            # It is done in the very second in which it is preempted, and loses nothing.
            return
        elif event["type"] == "lease.start":
            outcome.starts.append(at)
        elif event["type"] == "lease.preempt":
            outcome.preemptions += 1
            if outcome.is_running:
                outcome.ends.append(at)

    def _seconds(self, time: str) -> int:
        return int((datetime.fromisoformat(time) - self._zero).total_seconds())

    def _in_trace_terms(self, refusal: NoValidHost) -> str:
        """The simulation's dates and its request ids mean nothing once it is over."""
        text = str(refusal).removesuffix(f" (request {refusal.request_id})")
        earliest = refusal.earliest_start
        return text.replace(earliest, f"at {self._seconds(earliest)} s") if earliest else text


def _flavor(nodes: NodeSet) -> Json:
    return {"extra_specs": {f"resources:{name}": n for name, n in nodes.amounts.items()}}


def summarize(workload: Workload, outcomes: Sequence[Outcome]) -> Json:
    """A figure is None if no job counts towards it. Only best-effort jobs wait or are slowed."""
    ran = [one for one in outcomes if one.ends]
    queued = [one for one in ran if one.job.start is None]
    waits = sorted(one.starts[0] - one.job.arrival for one in queued)
    makespan = utilisation = slowdown = None
    if ran:
        makespan = max(one.ends[-1] for one in ran) - min(one.job.arrival for one in ran)
        used = sum(cpus(one.job.nodes) * one.job.run_time for one in ran)
        if capacity := cpus(workload.site):
            utilisation = round(100 * used / (capacity * makespan), 2)
    if queued:
        slowdown = round(statistics.mean(map(_bounded_slowdown, queued)), 2)
    return {
        "jobs": len(outcomes) + workload.skipped.total(),
        "skipped": workload.skipped.total(),
        "refused": sum(one.refusal is not None for one in outcomes),
        "utilisation_percent": utilisation,
        "mean_wait": round(statistics.mean(waits)) if waits else None,
        "p95_wait": waits[math.ceil(len(waits) * 95 / 100) - 1] if waits else None,
        "longest_wait": max(waits, default=None),
        "mean_slowdown": slowdown,
        "preemptions": sum(one.preemptions for one in outcomes),
        "makespan": makespan,
    }


def timeline(outcome: Outcome) -> Json:
    return {
        "job": outcome.job.name,
        "nodes": node_count(outcome.job.nodes),
        "arrival": outcome.job.arrival,
        "promised": outcome.promised,
        "starts": outcome.starts,
        "ends": outcome.ends,
        "state": "refused" if outcome.refusal else "ended",
        "reason": outcome.refusal,
    }


def _bounded_slowdown(outcome: Outcome) -> float:
    job = outcome.job
    return max(1, (outcome.ends[-1] - job.arrival) / max(job.run_time, _SLOWDOWN_BOUND_S))
