"""Turns Nova's request into ours, or says by name what cannot be honoured."""

from collections.abc import Iterator, Sequence
from typing import Any

from scheduler._client import Json
from scheduler._integrations.nova.cloud import Cloud
from scheduler._integrations.nova.http_clients import Node
from scheduler._integrations.nova.nodes import ZONE_KEY, NodeDirectory
from scheduler._integrations.nova.placement_query import query_of
from scheduler._integrations.nova.rpc_objects import CHECK_TYPE, RequestSpec
from scheduler._integrations.nova.settings import Prefilter, Settings
from scheduler.errors import InvalidRequest, NoValidHost

#: Nova has acted on these itself.
_HANDLED_HINTS = ("group", CHECK_TYPE)
_NO_NETWORK = "none"


def request_of(spec: RequestSpec, instances: Sequence[str], cloud: Cloud) -> Json:
    directory, flavor = cloud.directory, spec.flavor
    zones = {aggregate.metadata.get(ZONE_KEY) for aggregate in directory.aggregates} - {""}
    requested, ignored = _narrowed_by_group(spec, cloud)
    return {
        "mirrored": True,
        "instances": [{"uuid": uuid} for uuid in instances],
        "project_id": spec.project_id,
        "flavor": flavor.model_dump() | {"name": flavor.name or None},
        "query": query_of(spec, cloud),
        "image": image_of(spec),
        # As in Nova, a zone that no aggregate has, such as the default one, excludes no host.
        "availability_zone": spec.availability_zone if spec.availability_zone in zones else None,
        "group": _group(spec),
        "hints": _hints(spec, cloud.settings),
        "force_hosts": _names(requested or (), cloud),
        "ignore_hosts": [*_names(ignored, cloud), *cloud.unconfirmed],
    }


def check_honoured(spec: RequestSpec, settings: Settings) -> None:
    causes = [
        f"{name}: {why}"
        for name, why in _unsupported(spec, settings)
        if name not in settings.waived
    ]
    if causes:
        raise InvalidRequest("; ".join(causes))


def image_of(spec: RequestSpec) -> Json:
    plain = {k: v for k, v in spec.image.properties.items() if isinstance(v, str | int | float)}
    return {"id": spec.image.id or None, "properties": plain}


def requested_nodes(spec: RequestSpec, directory: NodeDirectory) -> list[Node] | None:
    """Those that it is forced onto or asks for, or None if any will do."""
    destination, nodes = spec.requested_destination, None
    for hosts in filter(any, (spec.force_hosts, [destination.host])):
        nodes = [n for n in directory.nodes_on(hosts) if nodes is None or n in nodes]
    for names in filter(any, (spec.force_nodes, [destination.node])):
        nodes = [
            n for n in (directory.nodes.values() if nodes is None else nodes) if n.name in names
        ]
    if nodes == []:
        raise NoValidHost("the host that was asked for is not known")
    return nodes


def _narrowed_by_group(spec: RequestSpec, cloud: Cloud) -> tuple[list[Node] | None, list[Node]]:
    """The nodes to keep to, and to keep off. A member that moves has no claim at its source."""
    directory, group = cloud.directory, spec.instance_group
    requested = requested_nodes(spec, directory)
    ignored = directory.nodes_on(filter(None, spec.ignore_hosts))
    member_nodes = cloud.unseen_member_nodes(group) if group else []
    unseen = [node for node in member_nodes if node not in ignored]
    is_own_source = spec.cell and not ignored and len(unseen) == 1
    if not (group and unseen) or is_own_source:
        return requested, ignored
    if group.policy == "anti-affinity" and (group.rules.max_server_per_host or 1) == 1:
        return requested, ignored + unseen
    if group.policy == "affinity":
        together = directory.nodes_on(group.hosts)
        if not (requested := [n for n in together if requested is None or n in requested]):
            raise NoValidHost("the host that was asked for is not that of the server's group")
    return requested, ignored


def _unsupported(spec: RequestSpec, settings: Settings) -> Iterator[tuple[str, str]]:
    """Each name, by which an operator may waive it, and the reason."""
    if spec.image.properties.get("img_hv_requested_version"):
        yield "img_hv_requested_version", "hypervisor versions are not compared with an image's"
    if spec.is_rebuild:
        return
    if spec.numa_topology:
        yield "numa_topology", "NUMA cells, pinned CPUs and huge pages cannot be fitted"
    in_placement = {group.requester_id.rpartition("-")[0] for group in spec.requested_resources}
    if any(request.request_id not in in_placement for request in spec.pci_requests.requests):
        yield "pci_requests", "PCI devices that Placement does not count cannot be fitted"
    networks = (one.port_id or one.network_id for one in spec.requested_networks.objects)
    if Prefilter.ROUTED_NETWORKS in settings.prefilters and set(networks) - {_NO_NETWORK, ""}:
        yield "routed_networks", "the segments of a network cannot be looked up"


def _group(spec: RequestSpec) -> Json | None:
    if not (group := spec.instance_group):
        return None
    limit = group.rules.max_server_per_host
    return {
        "name": group.uuid,
        "policy": group.policy,
        "max_per_domain": limit,
        "members": group.members,
    }


def _hints(spec: RequestSpec, settings: Settings) -> dict[str, Any]:
    """Nova makes a list of every value."""
    return {
        name: values[0] if len(values) == 1 else values
        for name, values in spec.scheduler_hints.items()
        if values and name not in _HANDLED_HINTS and f"hint:{name}" not in settings.waived
    }


def _names(nodes: Sequence[Node], cloud: Cloud) -> list[str]:
    trees = cloud.trees
    return [trees[node.uuid].name if node.uuid in trees else node.name for node in nodes]
