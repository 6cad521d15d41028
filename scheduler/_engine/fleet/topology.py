"""What hosts share: racks, rooms and zones, which are *domains*, and pools."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from scheduler._engine.fleet.columns import Mask, Numbers, Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._model.request import HOST


def domain_of(host: Host, level: str, hierarchy: Sequence[str]) -> tuple[str | None, ...] | None:
    """A name counts within the levels above it, so two rooms may each have a rack `r1`."""
    if level not in host.topology:
        return None
    above = hierarchy[: hierarchy.index(level)] if level in hierarchy else ()
    return tuple(map(host.topology.get, (*above, level)))


def levels_of(hosts: Iterable[Host], hierarchy: Sequence[str]) -> list[str]:
    """Those that any of the hosts has: the hierarchy's from the top down, and then the rest."""
    found = {level for host in hosts for level in host.topology}
    return [level for level in hierarchy if level in found] + sorted(found.difference(hierarchy))


def names_hosts(table: HostTable, level: str) -> bool:
    """Whether a domain at this level is named after a host in it, as a chassis may be."""
    if level not in table.levels:
        return False
    naming = table.facts(("naming level", level), lambda h: h.is_named_in(h.topology.get(level)))
    return any(naming.distinct(table.present()))


class Domains:
    """The fleet's domains at one level, by number. Valid until a host's description changes."""

    def __init__(self, table: HostTable, level: str) -> None:
        self._table = table
        #: Each host's domain, and whether it has one at all.
        self.numbers: Rows
        self.known: Mask
        if level == HOST:
            self.numbers = np.arange(len(table.hosts))
            self.known = np.ones(len(table.hosts), np.bool_)
        else:
            # Callers choose the level, and each new column costs a pass over the fleet.
            level = level if level in table.levels else ""
            read = partial(domain_of, level=level, hierarchy=table.hierarchy)
            coded = table.facts(("domain", level), read)
            self.numbers, self.known = coded.codes, coded.where("known", bool)

    def of(self, hosts: Iterable[str]) -> set[int]:
        rows = map(self._table.row_named, hosts)
        return {int(self.numbers[row]) for row in rows if self.known[row]}

    def tally(self, domains: Sequence[int]) -> Rows:
        """For each host, how often its domain is among these."""
        size = int(self.numbers.max(initial=0)) + 1
        return np.bincount(np.array(domains, np.intp), minlength=size).take(self.numbers)

    def total(self, values: Numbers) -> Numbers:
        """For each host, the sum over its domain."""
        return np.bincount(self.numbers, values).take(self.numbers).astype(np.float64)


def pools_of(table: HostTable, host: Host) -> list[Host]:
    """Those in service. One that serves fewer hosts comes first, as others depend less on it."""
    pools = [pool for pool in table.pools_in(table.aggregates_of(host)) if pool is not host]
    pools = [pool for pool in pools if not outage(table, pool)]
    return sorted(pools, key=lambda pool: _audience(table, pool)) if pools[1:] else pools


def outage(table: HostTable, pool: Host) -> str | None:
    if pool.name in table.unheard:
        return "yet to report"
    return "down" if pool.record.is_down else "disabled" if table.why_disabled(pool) else None


def pooled(
    table: HostTable, own: Numbers, combine: Callable[[Iterable[float]], float] = sum
) -> Numbers | float:
    """For each host, `combine` over its pools' values in the column `own`."""
    values = {
        pool.name: value
        for pool in table.pools_in(None)
        if (value := float(own[table.row(pool)])) and not outage(table, pool)
    }
    if not values:
        return 0

    def of(aggregates: frozenset[str]) -> float:
        return combine([0, *(values.get(pool.name, 0) for pool in table.pools_in(aggregates))])

    question = combine, *((p.shares_with, values.get(p.name)) for p in table.pools_in(None))
    return table.aggregates().map(question, of)


def served_by(table: HostTable, pool: Host) -> Mask:
    names = table.aggregates_of(pool)
    return table.aggregates().where(("in any", names), lambda own: not names.isdisjoint(own))


def _audience(table: HostTable, pool: Host) -> tuple[int, str]:
    return int(served_by(table, pool).sum()), pool.name
