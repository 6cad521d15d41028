"""Places an instance with, away from, or in the same subnet as what a hint names."""

import ipaddress
from collections.abc import Iterator
from typing import Any

from scheduler._engine.fleet.attributes import HostAttribute
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins.base import Check, ColumnFilter
from scheduler._model.input.parsing import split_at_commas
from scheduler._model.request import Instance
from scheduler.errors import InvalidRequest

_INSTANCES = {"type": ["string", "integer", "array"], "items": {"type": ["string", "integer"]}}


class SameHostFilter(ColumnFilter):
    def describe_hints(self) -> list[dict[str, Any]]:
        description = "Share a host with this instance, or with any of these."
        return [{"name": "same_host", "description": description, "schema": _INSTANCES}]

    def is_steady(self, table: HostTable, instance: Instance) -> bool:
        return "same_host" not in instance.hints

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        if others := _instances_in(instance, "same_host"):
            hosts = table.named(table.hosts_seen_by(instance, others))
            cause = "with no instance of the same_host hint"
            yield Check(hosts, cause, lambda _: "has none of same_host")


class DifferentHostFilter(ColumnFilter):
    def describe_hints(self) -> list[dict[str, Any]]:
        description = "Keep off the host of this instance, or of all of these."
        return [{"name": "different_host", "description": description, "schema": _INSTANCES}]

    def is_steady(self, table: HostTable, instance: Instance) -> bool:
        return "different_host" not in instance.hints

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        def why(host: Host) -> str:
            return f"has {', '.join(sorted(others & host.instances.keys()))}, of different_host"

        if others := _instances_in(instance, "different_host"):
            hosts = table.named(table.hosts_seen_by(instance, others))
            yield Check(~hosts, "with an instance of the different_host hint", why)


class SimpleCIDRAffinityFilter(ColumnFilter):
    """Passes the hosts whose capability `host_ip` lies in a subnet."""

    def describe_hints(self) -> list[dict[str, Any]]:
        return [
            {
                "name": "build_near_host_ip",
                "description": "Use a host in the subnet of this IP address.",
                "schema": {"type": "string"},
            },
            {
                "name": "cidr",
                "description": "The size of build_near_host_ip's subnet. The default is /24.",
                "schema": {"type": ["string", "integer"], "pattern": "^/?[0-9.]+$"},
            },
        ]

    def meets(self, hint: str, table: HostTable, host: Host, instance: Instance) -> bool:
        # A size alone places nothing.
        return bool(instance.hints.get("build_near_host_ip"))

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        if not (address := instance.hints.get("build_near_host_ip")):
            return
        size = str(instance.hints.get("cidr", 24)).removeprefix("/")
        try:
            subnet = ipaddress.ip_network(f"{address}/{size}", strict=False)
        except ValueError as problem:
            raise InvalidRequest(f"request.hints.build_near_host_ip and cidr: {problem}") from None

        def is_inside(value: object) -> bool:
            try:
                return ipaddress.ip_address(str(value)) in subnet
            except ValueError:
                return False

        reading = HostAttribute(table, "host_ip")
        yield Check(
            reading.where(subnet, is_inside),
            f"outside {subnet}",
            lambda host: f"host_ip is {reading.text(host) or 'not reported'} (wanted {subnet})",
        )


def _instances_in(instance: Instance, hint: str) -> set[str]:
    value = instance.hints.get(hint, "")
    # An id may have a comma in it, so text stands both for itself and for a list.
    listed = value if isinstance(value, list) else [value, *split_at_commas(str(value))]
    return {str(one) for one in listed if one != ""}
