"""Nova's compute API, for what Placement does not know."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from scheduler._integrations.nova.api import Api, Json, Rejected
from scheduler.errors import InvalidConfig

# The second is for a node whose cell is out, which must not hide the other cells.
_NOT_FOUND, _FAILED = 404, 500
_WITH_EXTRA_SPECS = "2.61"


class Node(NamedTuple):
    #: Also that of its root provider.
    uuid: str
    name: str
    #: The host of its compute service. With Ironic, many nodes share one.
    host: str
    facts: dict[str, Any]


class Service(NamedTuple):
    is_up: bool
    disabled: str | None = None


class Aggregate(NamedTuple):
    uuid: str
    name: str
    hosts: frozenset[str]
    metadata: dict[str, str]


class Compute(Api):
    service_type = "compute"
    # From 2.88, listing hypervisors can make a call to each of them.
    microversion = "2.53"
    title = "the compute API"

    def nodes(self) -> list[Node] | None:
        """None if they can only be asked for one by one."""
        try:
            return list(map(_node, self._pages("/os-hypervisors/detail", "hypervisors", [_FAILED])))
        except Rejected:
            return None

    def node(self, uuid: str) -> Node | None:
        """None for a provider that is not Nova's, or whose host is in no cell that answers."""
        try:
            return _node(
                self._request("GET", f"/os-hypervisors/{uuid}", [_NOT_FOUND, _FAILED])["hypervisor"]
            )
        except Rejected:
            return None

    def services(self) -> dict[str, Service]:
        found = self._request("GET", "/os-services", params={"binary": "nova-compute"})
        if "services" not in found:
            raise InvalidConfig("[nova] endpoint_override: must end in the API's version, /v2.1")
        return {one["host"]: _service(one) for one in found["services"]}

    def aggregates(self) -> list[Aggregate]:
        return [
            Aggregate(one["uuid"], one["name"], frozenset(one["hosts"]), one["metadata"])
            for one in self._request("GET", "/os-aggregates")["aggregates"]
        ]

    def flavors(self) -> list[Json]:
        return list(
            self._pages("/flavors/detail", "flavors", (), _WITH_EXTRA_SPECS, is_public="none")
        )

    def _pages(
        self,
        path: str,
        key: str,
        expected: Collection[int],
        version: str | None = None,
        **query: str,
    ) -> Iterator[Json]:
        # The link itself may name a host that only the API's proxy can reach.
        while True:
            page = self._request("GET", path, expected, version, params=query)
            yield from page[key]
            if not (page[key] and page.get(f"{key}_links")):
                return
            query = query | {"marker": page[key][-1]["id"]}


def _node(found: Json) -> Node:
    keys = "hypervisor_type", "hypervisor_version", "hypervisor_hostname", "host_ip", "cpu_info"
    facts = {key: found[key] for key in keys if found.get(key)}
    return Node(found["id"], found["hypervisor_hostname"], found["service"]["host"], facts)


def _service(found: Json) -> Service:
    reason = f": {found['disabled_reason']}" if found.get("disabled_reason") else ""
    is_disabled = found["status"] != "enabled"
    return Service(found["state"] == "up", f"by Nova{reason}" if is_disabled else None)
