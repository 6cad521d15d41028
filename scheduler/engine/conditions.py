"""The checks that hold in every stack, whatever it lists."""

from collections.abc import Iterator

from scheduler.engine.columns import Mask
from scheduler.engine.host import Host
from scheduler.engine.plugins import Check
from scheduler.engine.table import HostTable
from scheduler.model.amounts import units
from scheduler.model.request import Instance

CAPACITY = "capacity"


def eligibility(table: HostTable, instance: Instance) -> Iterator[tuple[str, Check]]:
    if instance.force_hosts:
        yield "force_hosts", _plain(table.named(instance.force_hosts), "not in force_hosts")
    if instance.ignore_hosts:
        yield "ignore_hosts", _plain(~table.named(instance.ignore_hosts), "in ignore_hosts")
    if zone := instance.availability_zone:
        zones = table.facts("zone", lambda host: host.topology.get("zone"))
        yield (
            "availability_zone",
            _plain(zones.where(zone, lambda z: z == zone), f"not in zone {zone!r}"),
        )
    if disabled := table.policy.disabled:
        yield (
            "disabled",
            Check(table.enabled(), lambda _: "disabled", lambda h: f"disabled: {disabled[h.name]}"),
        )
    yield "down", _plain(table.up(), "down (silent)")


def room(table: HostTable, instance: Instance) -> Iterator[tuple[str, Check]]:
    """Whether each host has the totals. Whether its tree can give them is asked later."""
    for resource_class, amount in instance.demand.items():
        yield CAPACITY, _enough(table, resource_class, amount)


def _plain(passes: Mask, cause: str) -> Check:
    return Check(passes, lambda _: cause, lambda _: cause)


def _enough(table: HostTable, resource_class: str, amount: int) -> Check:
    free = table.free(resource_class)
    short = f"short of {resource_class} (wanted {units(amount)}"

    def why(host: Host) -> str:
        stocks = host.stocks_in(resource_class)
        faults = "".join(f"; {stock.path}: {stock.fault}" for stock in stocks if stock.fault)
        has = f"{units(host.free(resource_class))} free" if stocks else "it has none"
        return f"{short}, {has}{faults})"

    return Check(
        free >= amount, lambda rows: f"{short}, at most {units(free[rows].max())} free)", why
    )
