"""Places an instance near others in the network, by the closest topology level that they share."""

from typing import Any

import numpy as np

from scheduler._engine.fleet.columns import Mask, Numbers, Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.fleet.topology import Domains, levels_of
from scheduler._engine.plugins.base import ColumnWeigher
from scheduler._model.request import HOST, Instance

NEAR, NEAR_GROUP, NEAR_LEVEL = "near", "near_group", "near_level"


class ProximityWeigher(ColumnWeigher):
    # So that one level nearer outweighs a weigher of multiplier 1, with up to nine levels.
    default_multiplier = 10.0

    def describe_hints(self) -> list[dict[str, Any]]:
        one = ["string", "integer"]
        return [
            {
                "name": NEAR,
                "description": "Be as near as possible to this instance, or to any of these.",
                "schema": {"type": [*one, "array"], "items": {"type": one}},
            },
            {
                "name": NEAR_GROUP,
                "description": "Be as near as possible to a member of this group of the project.",
                "schema": {"type": one},
            },
            {
                "name": NEAR_LEVEL,
                "description": "The topology level that is near enough for near and near_group to "
                "count as honored. The default is the lowest that the others' hosts have.",
                "schema": {"type": "string"},
            },
        ]

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        weights = np.zeros(len(rows))
        if hosts := _hosts(table, instance, NEAR) | _hosts(table, instance, NEAR_GROUP):
            rings = [ring for _, ring in _rings(table, hosts)]
            for closeness, ring in enumerate(rings, 1):
                weights[ring.take(rows)] = closeness / len(rings)
        return weights

    def meets(self, hint: str, table: HostTable, host: Host, instance: Instance) -> bool:
        if hint == NEAR_LEVEL:
            given = instance.hints.keys() & {NEAR, NEAR_GROUP}
            return bool(given) and all(self.meets(one, table, host, instance) for one in given)
        if not (hosts := _hosts(table, instance, hint)):
            # Somebody has to be a group's first member.
            own = instance.group and instance.group.name
            return hint == NEAR_GROUP and str(instance.hints[hint]) == own
        rings = dict(_rings(table, hosts))
        level = instance.hints.get(NEAR_LEVEL) or [*rings][-2:][0]
        return level in rings and bool(rings[level][table.row(host)])


def _hosts(table: HostTable, instance: Instance, hint: str) -> set[str]:
    """The hosts that a hint points at."""
    if (value := instance.hints.get(hint)) is None:
        return set()
    if hint == NEAR_GROUP:
        return table.roster(instance.project_id, str(value)).hosts
    others = value if isinstance(value, list) else [value]
    return set(table.hosts_seen_by(instance, map(str, others)))


def _rings(table: HostTable, hosts: set[str]) -> list[tuple[str, Mask]]:
    """For each level, the hosts that share a domain with any of these. The widest come first."""
    rings = []
    for level in levels_of(filter(None, map(table.get, hosts)), table.hierarchy):
        domains = Domains(table, level)
        rings.append((level, domains.tally(list(domains.of(hosts))) > 0))
    rings.sort(key=lambda ring: -np.count_nonzero(ring[1]))
    return [*rings, (HOST, table.named(hosts))]
