"""The checks that hold in every stack, whatever it lists."""

from collections.abc import Iterator

from scheduler.engine.columns import Numbers
from scheduler.engine.host import Host
from scheduler.engine.plugins import Check
from scheduler.engine.table import HostTable
from scheduler.model.amounts import Amounts, units
from scheduler.model.request import Instance


def eligibility(table: HostTable, instance: Instance) -> Iterator[tuple[str, Check]]:
    if instance.force_hosts:
        yield "force_hosts", Check(table.named(instance.force_hosts), "not in force_hosts")
    if instance.ignore_hosts:
        yield "ignore_hosts", Check(~table.named(instance.ignore_hosts), "in ignore_hosts")
    if instance.leaves:
        yield "source", Check(~table.named([instance.leaves]), "where it already is")
    if zone := instance.availability_zone:
        yield "availability_zone", Check(table.located("zone", zone), f"not in zone {zone!r}")
    yield (
        "disabled",
        Check(table.enabled(), "disabled", lambda host: f"disabled: {table.why_disabled(host)}"),
    )
    yield "down", Check(table.up(), "down (silent)")
    if group := instance.group:
        taken = table.in_group(instance.project_id, group.name) | table.running(group.members)
        yield "group", Check(~taken, f"with a member of the anti-affinity group {group.name!r}")


def room(table: HostTable, demand: Amounts) -> Iterator[Check]:
    """Whether each host has the totals. Whether its tree can give them is asked later."""
    for name, amount in demand.items():
        yield enough(table, name, amount, table.free(name), "free")
    if not demand:
        # Such a host has nothing free, which stops every other instance.
        held = table.numbers("held whole", lambda h: any(c.whole for c in h.claims.values()))
        yield Check(held == 0, "held whole by another instance", subject="whole node")


def enough(table: HostTable, resource_class: str, amount: int, column: Numbers, how: str) -> Check:
    """Whether `column`, which is what each host has, reaches the amount."""
    short = f"short of {resource_class} (wanted {units(amount)}"

    def why(host: Host) -> str:
        stocks = host.stocks_in(resource_class)
        faults = "".join(f"; {stock.path}: {stock.fault}" for stock in stocks if stock.fault)
        has = f"{units(column[table.row(host)])} {how}" if stocks else "it has none"
        return f"{short}, {has}{faults})"

    return Check(
        column >= amount,
        lambda rows: f"{short}, at most {units(column[rows].max())} {how})",
        why,
        resource_class,
        lambda rows: 1 - column[rows] / amount,
    )
