"""Hosts and claims as the plain JSON values that calls return."""

from typing import Any

from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._model.amounts import Allocations, in_units, units
from scheduler._model.claim import Claim, Origin
from scheduler._model.history import Difference
from scheduler._service.hosts.states import State
from scheduler._service.replica import Replica
from scheduler._service.times import iso_time

Json = dict[str, Any]


def selection(claim: Claim, origin: Origin) -> Json:
    view = room_view(claim) | {"alternates": [{"host": host} for host in origin.alternates]}
    if origin.offers:
        view["offers"] = [
            {"host": o.host, "allocations": allocations_view(o.allocations), "mappings": o.mappings}
            for o in origin.offers
        ]
    return view


def claim_view(replica: Replica, claim: Claim) -> Json:
    # In a move, an instance need only be at one end.
    ends = [claim] if claim.is_hold else replica.claims_of(claim.instance_uuid)
    places = map(replica.host, claim.places)
    return room_view(claim) | {
        "state": claim.state,
        "project_id": claim.project_id,
        "claimed_at": iso_time(claim.starts_at),
        "expires_at": None if claim.expires_at is None else iso_time(claim.expires_at),
        "lease_id": claim.lease_id,
        "ends_at": None if claim.ends_at is None else iso_time(claim.ends_at),
        "overstays": claim.overstays,
        "move": claim.move if claim.is_moving else None,
        "orphan": all(end.id in replica.host(end.host).record.orphans for end in ends),
        "vanished": [path for place in places for path in place.vanished(claim)],
        "fault": fault_of(replica, claim),
    }


def fault_of(replica: Replica, claim: Claim) -> str | None:
    """What has become of a device or a pool that the claim holds."""
    return next(filter(None, (replica.host(name).failure(claim) for name in claim.places)), None)


def allocations_view(allocations: Allocations) -> Json:
    return {path: in_units(amounts) for path, amounts in allocations.items()}


def difference_views(differences: list[Difference]) -> list[Json]:
    return [{"path": ".".join(path), "before": old, "after": new} for path, old, new in differences]


def host_summary(table: HostTable, host: Host, state: State, report_age: float | None) -> Json:
    return {
        "name": host.name,
        "state": state,
        "up": not host.record.is_down,
        "disabled": table.why_disabled(host),
        "faults": {stock.path: stock.fault for stock in host.stocks.values() if stock.fault},
        "report_age": None if report_age is None else int(report_age),
        "aggregates": sorted(table.aggregates_of(host)),
        "topology": dict(host.topology),
        "unclaimed": host.unclaimed(),
        "free": in_units(dict(sorted(host.free_amounts().items()))),
        "free_now": in_units(dict(sorted(host.free_now().items()))),
    }


def host_detail(table: HostTable, host: Host, state: State, report_age: float | None) -> Json:
    providers: dict[str, Json] = {}
    for stock, now in zip(host.stocks.values(), host.stocks_now(), strict=True):
        providers.setdefault(stock.path, {})[stock.resource_class] = {
            "capacity": units(stock.capacity),
            "claimed": units(now.claimed),
            "booked": units(max(0, now.free - stock.free)),
            "foreign": units(stock.foreign),
            "free": units(stock.free),
        }
    return host_summary(table, host, state, report_age) | {
        "leases": sorted({hold.lease_id for hold in host.holds.values() if hold.lease_id}),
        "capabilities": host.capabilities(),
        "traits": sorted(host.traits()),
        "metadata": {key: sorted(values) for key, values in host.metadata.items()},
        "providers": providers,
        "affected": sorted({c.instance_uuid for c in host.claims.values() if host.failure(c)}),
        "mirrored": bool(host.record.mirror),
        "is_pool": host.shares_with is not None,
        "pools": sorted(p.name for p in table.pools_in(table.aggregates_of(host)) if p is not host),
    }


def room_view(claim: Claim) -> Json:
    return {
        "instance_uuid": claim.instance_uuid,
        "claim_id": claim.id,
        "host": claim.host,
        "aggregate": claim.aggregate,
        "allocations": allocations_view(claim.allocations),
    }
