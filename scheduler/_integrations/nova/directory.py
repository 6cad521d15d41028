"""What the compute API said at one time: Nova's nodes, their services, and its aggregates."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from scheduler._integrations.mirroring import aggregate_name, stack_name
from scheduler._integrations.nova.api import Json
from scheduler._integrations.nova.compute import Aggregate, Node, Service
from scheduler._integrations.nova.tree import DISABLED, Tree

STACK_KEY = "scheduler:stack"
CELL_KEY = "scheduler:cell"
ZONE_KEY = "availability_zone"

_ALSO_RUNS = {"x86_64": ["i686"], "qemu": ["kvm"]}


class Directory:
    """Never changed, so any thread may read it."""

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

    def standing(self, uuid: str) -> object:
        """All that it adds to the description of this node."""
        node = self.nodes.get(uuid)
        return node and (node, self.service_of(node), self.zone_of(node))

    def described(self, tree: Tree) -> Json:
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

    def mirrored_aggregates(self, trees: Mapping[str, Tree]) -> Json:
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

    def naming_nodes(self, entry: Json) -> Json:
        """A filter of nova.conf lists the hosts of services, whose nodes may have other names."""
        if not (hosts := entry.get("isolated_hosts")):
            return entry
        each = ([node.name for node in self.nodes_on([host])] or [host] for host in hosts)
        return entry | {"isolated_hosts": [name for names in each for name in names]}

    def _by_host(self, key: str) -> dict[str, str]:
        having = (one for one in self.aggregates if one.metadata.get(key))
        return {host: one.metadata[key] for one in having for host in one.hosts}


def _supported_instances(node: Node, tree: Tree) -> list[list[str]]:
    """No API gives Nova's own list, so this is worked out from the CPU and the hypervisor."""
    cpu = node.facts.get("cpu_info")
    native = [cpu["arch"]] if isinstance(cpu, dict) and cpu.get("arch") else []
    traits = (re.fullmatch("(?:HW|COMPUTE)_ARCH_(.+)", trait) for trait in tree.root.traits)
    architectures = _with_kin([*native, *(found[1] for found in traits if found)])
    kind = node.facts.get("hypervisor_type", "unknown")
    hypervisors = _with_kin(["baremetal" if kind == "ironic" else kind])
    mode = "exe" if "lxc" in hypervisors else "hvm"
    return [[one, hypervisor, mode] for one in architectures for hypervisor in hypervisors]


def _with_kin(names: Iterable[str]) -> list[str]:
    own = {name.lower() for name in names}
    return sorted(own.union(*(_ALSO_RUNS.get(name, ()) for name in own)))
