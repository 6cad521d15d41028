"""Compute nodes as Placement and the compute API describe them, and as the mirror takes them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from scheduler._client import Json
from scheduler._integrations.mirror_client import aggregate_name, stack_name
from scheduler._integrations.nova.http_clients import (
    Aggregate,
    Node,
    Provider,
    ProviderRef,
    Service,
)
from scheduler._model.report import MAX_RATIO

DISABLED = "COMPUTE_STATUS_DISABLED"
_SHARING = "MISC_SHARES_VIA_AGGREGATE"

STACK_KEY = "scheduler:stack"
CELL_KEY = "scheduler:cell"
ZONE_KEY = "availability_zone"

_ALSO_RUNS = {"x86_64": ["i686"], "qemu": ["kvm"]}


class ProviderTree:
    """A tree of Placement's providers: a compute node or a shared pool."""

    def __init__(self, providers: Iterable[Provider]) -> None:
        by_name = sorted(providers, key=lambda provider: provider.listed.name)
        self.providers = {provider.listed.uuid: provider for provider in by_name}
        self.root = self.providers[by_name[0].listed.root]
        self.uuid, self.name = self.root.listed.uuid, _path_segment(self.root)
        self.is_pool = _SHARING in self.root.traits
        self.listing: frozenset[ProviderRef] = frozenset(provider.listed for provider in by_name)
        #: A pool is shared with a tree if any provider of that is in its aggregate.
        self.aggregates = frozenset[str]().union(*(provider.aggregates for provider in by_name))

    def path(self, uuid: str) -> str:
        provider = self.providers[uuid]
        parent = provider.listed.parent
        return f"{self.path(parent)}/{_path_segment(provider)}" if parent else self.name

    @cached_property
    def uuids(self) -> dict[str, str]:
        """By path."""
        return {self.path(uuid): uuid for uuid in self.providers}

    def report(self, used: Mapping[str, Mapping[str, int]] = {}) -> Json:
        """`used` is by provider."""
        entries: dict[str, Json] = {
            uuid: {
                "name": _path_segment(provider),
                "inventory": {name: _inventory(one) for name, one in provider.inventories.items()},
                "used": used.get(uuid, {}),
                "traits": sorted(provider.traits),
                "children": [],
            }
            for uuid, provider in self.providers.items()
        }
        for uuid, provider in self.providers.items():
            if provider.listed.parent:
                entries[provider.listed.parent]["children"].append(entries[uuid])
        return entries[self.uuid]


def _path_segment(provider: Provider) -> str:
    return provider.listed.name.replace("%", "%25").replace("/", "%2F")


def _inventory(given: Json) -> Json:
    total, ratio = given["total"], min(given["allocation_ratio"], MAX_RATIO)
    if ratio <= 0 or given["min_unit"] > given["max_unit"]:
        return {"total": total, "reserved": total}
    inventory = {
        "total": total,
        "reserved": min(given["reserved"], total),
        "allocation_ratio": ratio,
    }
    # A rule that can refuse nothing is left out, since hosts without rules are quicker to fit.
    inventory |= {rule: given[rule] for rule in ("min_unit", "step_size") if given[rule] > 1}
    if given["max_unit"] < total * ratio:
        inventory["max_unit"] = given["max_unit"]
    return inventory


class NodeDirectory:
    """What the compute API said at one time: Nova's nodes, their services, and its aggregates.

    It is never changed, so any thread may read it.
    """

    def __init__(
        self,
        nodes: Mapping[str, Node],
        services: Mapping[str, Service],
        aggregates: Sequence[Aggregate],
        default_zone: str,
    ) -> None:
        self.nodes, self.services, self.aggregates = nodes, services, aggregates
        self._default_zone = default_zone
        self._names = {one.uuid: aggregate_name(one.name or "", one.uuid) for one in aggregates}
        self._on_host: dict[str, list[Node]] = defaultdict(list)
        for node in nodes.values():
            self._on_host[node.host.lower()].append(node)
        self._zones, self._cells = self._by_host(ZONE_KEY), self._by_host(CELL_KEY)

    def nodes_on(self, hosts: Iterable[str]) -> list[Node]:
        return [node for host in hosts for node in self._on_host.get(host.lower(), ())]

    def service_of(self, node: Node) -> Service:
        """A cell that does not answer is left out of the list, with all its services."""
        return self.services.get(node.host, Service(is_up=False))

    def zone_of(self, node: Node) -> str:
        return self._zones.get(node.host, self._default_zone)

    def cell_of(self, node: Node) -> str | None:
        return self._cells.get(node.host)

    def name_of(self, aggregate: str) -> str:
        """One that only Placement has goes by its UUID."""
        return self._names.get(aggregate, aggregate)

    def fingerprint(self, uuid: str) -> object:
        """All that it adds to the description of this node."""
        node = self.nodes.get(uuid)
        return node and (node, self.service_of(node), self.zone_of(node))

    def described(self, tree: ProviderTree) -> Json:
        """A node, as `mirror_hosts` takes it, but for its consumers."""
        node = self.nodes[tree.uuid]
        service = self.service_of(node)
        capabilities = node.facts | {"supported_instances": _supported_instances(node, tree)}
        own = {"topology": {"zone": self.zone_of(node)}, "capabilities": capabilities}
        return {
            "report": tree.report() | own,
            "down": not service.is_up,
            "disabled": service.disabled or ("by Nova" if DISABLED in tree.root.traits else None),
        }

    def mirrored_aggregates(self, trees: Mapping[str, ProviderTree]) -> Json:
        members: dict[str, set[str]] = {}
        for aggregate in self.aggregates:
            nodes = self.nodes_on(aggregate.hosts)
            members[aggregate.uuid] = {trees[n.uuid].name for n in nodes if n.uuid in trees}
        for tree in trees.values():
            # Nova has the last word on its own, which it copies to Placement only afterwards.
            for uuid in tree.aggregates.difference(self._names):
                hosts = members.setdefault(uuid, set())
                hosts.update([tree.name] if tree.uuid in self.nodes else ())
        metadata = {one.uuid: one.metadata for one in self.aggregates}
        return {
            self.name_of(uuid): {
                "hosts": sorted(hosts),
                "metadata": {k: v for k, v in metadata.get(uuid, {}).items() if k.strip()},
                "stack": stack_name(metadata.get(uuid, {}).get(STACK_KEY)),
            }
            for uuid, hosts in members.items()
        }

    def with_node_names(self, entry: Json) -> Json:
        """A filter of nova.conf lists the hosts of services, whose nodes may have other names."""
        if not (hosts := entry.get("isolated_hosts")):
            return entry
        each = ([node.name for node in self.nodes_on([host])] or [host] for host in hosts)
        return entry | {"isolated_hosts": [name for names in each for name in names]}

    def _by_host(self, key: str) -> dict[str, str]:
        having = (one for one in self.aggregates if one.metadata.get(key))
        return {host: one.metadata[key] for one in having for host in one.hosts}


def _supported_instances(node: Node, tree: ProviderTree) -> list[list[str]]:
    """No API gives Nova's own list, so this is worked out from the CPU and the hypervisor."""
    cpu = node.facts.get("cpu_info")
    native = [cpu["arch"]] if isinstance(cpu, dict) and cpu.get("arch") else []
    traits = (re.fullmatch("(?:HW|COMPUTE)_ARCH_(.+)", trait) for trait in tree.root.traits)
    architectures = _with_compatible([*native, *(found[1] for found in traits if found)])
    kind = node.facts.get("hypervisor_type", "unknown")
    hypervisors = _with_compatible(["baremetal" if kind == "ironic" else kind])
    mode = "exe" if "lxc" in hypervisors else "hvm"
    return [[one, hypervisor, mode] for one in architectures for hypervisor in hypervisors]


def _with_compatible(names: Iterable[str]) -> list[str]:
    own = {name.lower() for name in names}
    return sorted(own.union(*(_ALSO_RUNS.get(name, ()) for name in own)))
