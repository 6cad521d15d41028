"""Whether planned claims can still be honoured. Tenants read this, so no host is named."""

from collections import Counter
from collections.abc import Collection, Iterable

from scheduler._engine.choosing.groups import Standing
from scheduler._engine.fleet.stock import Place
from scheduler._engine.fleet.table import HostTable
from scheduler._model.claim import Claim, Origin

#: Most instances are gone within this time of their lease's end. Only then is a later reservation
#: of their room disturbed.
HANDOVER_S = 60


def trouble(table: HostTable, hold: Claim) -> str | None:
    """What has gone wrong with a hold's host, devices or pools."""
    for name in hold.places:
        host, kind = table.get(name), "host" if name == hold.host else "pool"
        if not host:
            return f"a {kind} has been deleted"
        if host.record.is_down:
            return f"a {kind} is down"
        if table.why_disabled(host):
            return f"a {kind} is disabled"
        if host.failure(hold) or host.vanished(hold):
            return "a device has failed or gone"
    return None


def without_room(
    table: HostTable, claims: Iterable[Claim], tolerated: Collection[str] | None = ()
) -> dict[str, str]:
    """Why each of these has no room, if so, in a table that has none of them.

    On a host that is to be held whole, use of the classes `tolerated` is no obstacle. With None,
    only other claims are.
    """
    taken, causes = Counter[Place](), {}
    for claim in claims:
        if cause := trouble(table, claim) or _crowding(table, claim, taken, tolerated):
            causes[claim.instance_uuid] = cause
        else:
            taken.update({(path, name): amount for path, name, amount in claim.parts()})
    return causes


def against_groups(table: HostTable, claims: Collection[Claim]) -> dict[str, str]:
    """Which of these would break their group's rule, in a table that has none of them."""
    members = [claim for claim in claims if claim.group_name is not None]
    standings, causes = dict[str | None, Standing](), {}
    table.change_claims(put=members)
    try:
        for claim in members:
            if claim.group_name not in standings:
                instance = Origin.of(claim).instance
                assert instance.group
                standings[claim.group_name] = Standing(table, instance, instance.group)
            if standings[claim.group_name].is_broken_at(claim.host):
                causes[claim.instance_uuid] = (
                    f"a member of group {claim.group_name!r} is in the way"
                )
    finally:
        table.change_claims(drop=members)
    return causes


def _crowding(
    table: HostTable, claim: Claim, taken: Counter[Place], tolerated: Collection[str] | None
) -> str | None:
    for host in filter(None, map(table.get, claim.places)):
        portion = claim.portion(host.name)
        if portion.whole:
            is_short = bool(host.binding() if tolerated is None else host.occupant(tolerated))
        else:
            is_short = host.is_held_whole or any(
                taken[path, name] + amount > host.stocks[path, name].free
                for path, name, amount in portion.parts()
            )
        if is_short:
            overstays = any(other.overstays for other in host.claims.values())
            return "an instance overstays in its room" if overstays else "its room is in use"
    return None
