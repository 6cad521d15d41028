"""Places the instances of a request one after another, each seeing those before it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from scheduler.engine.columns import Mask
from scheduler.engine.fitting import allocate
from scheduler.engine.ranking import Ranking
from scheduler.engine.stack import Stack
from scheduler.engine.table import HostTable
from scheduler.model.amounts import DISK_GB, MEMORY_MB, VCPU, Allocations
from scheduler.model.claim import Claim
from scheduler.model.request import Instance


@dataclass(frozen=True, slots=True)
class Placement:
    instance: Instance
    host: str
    allocations: Allocations
    alternates: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    placements: list[Placement]
    #: Why the next instance found no host, unless all of them found one.
    refusal: str | None = None


def plan(
    table: HostTable, stack: Stack, scope: Mask, instances: Sequence[Instance], alternates: int
) -> Plan:
    """Choose hosts within `scope`. The table is left as it was."""
    placements: list[Placement] = []
    trials: list[Claim] = []
    try:
        for instance in sorted(instances, key=_size, reverse=True):
            if placements:
                trials.append(_trial(placements[-1]))
                table.change_claims(put=trials[-1:])
            ranking = Ranking(table, stack, scope, instance)
            hosts = [host for host, _ in itertools.islice(ranking.best(), 1 + alternates)]
            if not hosts:
                return Plan(placements, _refusal(ranking, len(placements), instances))
            others = tuple(host.name for host in hosts[1:])
            allocations = allocate(hosts[0], instance.demand)
            placements.append(Placement(instance, hosts[0].name, allocations, others))
        return Plan(placements)
    finally:
        table.change_claims(drop=trials)


def _size(instance: Instance) -> tuple[int, ...]:
    """Devices count for most, being the hardest to find."""
    devices = dict(instance.demand)
    ordinary = [devices.pop(name, 0) for name in (VCPU, MEMORY_MB, DISK_GB)]
    return sum(devices.values()), *ordinary


def _trial(placement: Placement) -> Claim:
    uuid = placement.instance.uuid
    return Claim(f"trial of {uuid}", uuid, placement.host, placement.allocations)


def _refusal(ranking: Ranking, placed: int, instances: Sequence[Instance]) -> str:
    if len(instances) == 1:
        return ranking.causes()
    refusal = f"{placed} of {len(instances)} instances fit; for the next, {ranking.causes()}"
    if any(instance.flavor != instances[0].flavor for instance in instances):
        refusal += "; mixed instances go largest first, and another order might fit"
    return refusal
