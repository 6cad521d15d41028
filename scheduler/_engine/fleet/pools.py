"""What shared pools add to the hosts that they serve."""

from collections.abc import Callable, Iterable

from scheduler._engine.fleet.columns import Mask, Numbers
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable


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
