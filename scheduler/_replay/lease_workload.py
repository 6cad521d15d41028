"""A trace of leases, whichever format it was read from. Times are seconds from the trace's zero."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from scheduler._model.amounts import VCPU
from scheduler._model.request import MAX_INSTANCES

#: No lease could ask for all of a larger fleet.
MAX_HOSTS = MAX_INSTANCES
#: Under the longest time that a lease may last or lie ahead.
MAX_SECONDS = 2**31


class NodeSet(NamedTuple):
    size: int
    #: What each of its nodes has, or asks for, of each resource class.
    amounts: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class Job:
    name: str
    arrival: int
    nodes: Sequence[NodeSet]
    #: What it asks for, which is all that the scheduler is told.
    duration: int
    run_time: int
    #: None for best effort.
    start: int | None = None
    preemptible: bool = False


@dataclass(frozen=True, slots=True)
class Workload:
    jobs: Sequence[Job]
    #: Empty if the trace does not say what it ran on.
    site: Sequence[NodeSet]
    #: How many jobs were left out, for each reason.
    skipped: Counter[str] = field(default_factory=Counter)

    def first(self, count: int) -> Self:
        """Those that arrive first, as if there were no others and none had been skipped."""
        jobs = sorted(self.jobs, key=lambda job: job.arrival)[:count]
        return replace(self, jobs=jobs, skipped=Counter())

    def on_hosts(self, count: int) -> Self:
        """On hosts with the most of each resource that a node of the site has, or else asks for."""
        largest = Counter[str]()
        for nodes in self.site or [nodes for job in self.jobs for nodes in job.nodes]:
            largest |= Counter(nodes.amounts)
        return replace(self, site=[NodeSet(count, largest)])


def node_count(sets: Sequence[NodeSet]) -> int:
    return sum(nodes.size for nodes in sets)


def cpus(sets: Sequence[NodeSet]) -> int:
    return sum(nodes.size * nodes.amounts.get(VCPU, 0) for nodes in sets)
