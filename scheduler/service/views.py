"""Hosts and claims as the plain JSON values that calls return."""

from datetime import UTC, datetime
from typing import Any

from scheduler.engine.host import Host
from scheduler.engine.table import HostTable
from scheduler.model.amounts import in_units, units
from scheduler.model.claim import Claim, Origin

Json = dict[str, Any]


def selection(claim: Claim, origin: Origin) -> Json:
    return _held(claim) | {"alternates": [{"host": host} for host in origin.alternates]}


def claim_view(claim: Claim, host: Host) -> Json:
    expiry = claim.expires_at and datetime.fromtimestamp(claim.expires_at, UTC)
    return _held(claim) | {
        "state": claim.state,
        "project_id": claim.project_id,
        "expires_at": expiry.isoformat(timespec="seconds") if expiry else None,
        "vanished": host.vanished(claim),
    }


def host_summary(table: HostTable, host: Host) -> Json:
    return {
        "name": host.name,
        "up": not host.record.down,
        "disabled": table.policy.disabled.get(host.name),
        "aggregates": sorted(table.membership.of(host.name)),
        "free": in_units(dict(sorted(host.free_amounts().items()))),
    }


def host_detail(table: HostTable, host: Host) -> Json:
    providers: dict[str, Json] = {}
    for stock in host.stocks.values():
        providers.setdefault(stock.path, {})[stock.resource_class] = {
            "capacity": units(stock.capacity),
            "claimed": units(stock.claimed),
            "foreign": units(stock.foreign),
            "free": units(stock.free),
        }
    return host_summary(table, host) | {
        "capabilities": host.capabilities(),
        "topology": dict(host.topology),
        "providers": providers,
        "faults": {stock.path: stock.fault for stock in host.stocks.values() if stock.fault},
    }


def _held(claim: Claim) -> Json:
    return {
        "instance_uuid": claim.instance_uuid,
        "claim_id": claim.id,
        "host": claim.host,
        "aggregate": claim.aggregate,
        "allocations": {path: in_units(amounts) for path, amounts in claim.allocations.items()},
    }
