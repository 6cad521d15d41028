"""Whether a lease's holds can still be honoured. Its words name no host, for tenants read them."""

from collections import Counter
from collections.abc import Iterable

from scheduler.engine.stock import Place
from scheduler.engine.table import HostTable
from scheduler.model.claim import Claim


def trouble(table: HostTable, hold: Claim) -> str | None:
    """What has gone wrong with a hold's host, devices or pools."""
    for name in hold.places:
        host, kind = table.get(name), "host" if name == hold.host else "pool"
        if not host:
            return f"a {kind} has been deleted"
        if host.record.down:
            return f"a {kind} is down"
        if table.why_disabled(host):
            return f"a {kind} is disabled"
        if host.failure(hold) or host.vanished(hold):
            return "a device has failed or gone"
    return None


def blocked(table: HostTable, holds: Iterable[Claim]) -> dict[str, str]:
    """Why each of these holds has no room, if so, in a table that has none of them."""
    taken, causes = Counter[Place](), {}
    for hold in holds:
        if cause := trouble(table, hold) or _crowding(table, hold, taken):
            causes[hold.instance_uuid] = cause
        else:
            taken.update({(path, name): amount for path, name, amount in hold.parts()})
    return causes


def _crowding(table: HostTable, hold: Claim, taken: Counter[Place]) -> str | None:
    for host in filter(None, map(table.get, hold.places)):
        portion = hold.portion(host.name)
        if portion.whole:
            is_short = bool(host.instances)
        else:
            is_short = host.is_held_whole or any(
                taken[path, name] + amount > host.stocks[path, name].free
                for path, name, amount in portion.parts()
            )
        if is_short:
            overstays = any(claim.overstays for claim in host.claims.values())
            return "an instance overstays in its room" if overstays else "its room is in use"
    return None
