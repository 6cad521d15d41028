"""The cloud that the gateway serves, and a cache of its providers, nodes and allocations."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from oslo_config import cfg

from scheduler._client import Json
from scheduler._integrations.nova.http_clients import (
    Allocations,
    Compute,
    Node,
    Placement,
    ProviderRef,
    Rejected,
    Service,
)
from scheduler._integrations.nova.nodes import NodeDirectory, ProviderTree
from scheduler._integrations.nova.rpc_objects import ServerGroup
from scheduler._integrations.nova.settings import Settings

T = TypeVar("T")
R = TypeVar("R")

_READERS = 8
# For more new nodes than this, it is quicker to list them all.
_ASKED_ONE_BY_ONE = 50
_RECHECKS_IN_A_POLL = 10


class Cloud:
    """Its APIs, and what is known of it. One thread reads what has changed, and any may look it up.

    Creating it makes no call.
    """

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.settings = settings = Settings(conf)
        lenders = (conf, "placement"), (settings.nova_conf, "placement")
        self.placement = Placement.connect(*lenders)
        self.compute = Compute.connect((conf, "nova"), *lenders)
        self.directory = NodeDirectory({}, {}, [], settings.default_zone)
        #: By the UUID of the root, also those that are neither Nova's nodes nor pools.
        self.trees: dict[str, ProviderTree] = {}
        #: The UUIDs of the nodes and the pools, by their names here.
        self.roots: dict[str, str] = {}
        #: Mirrored hosts that Placement has, but the compute API has not shown to this gateway.
        self.unconfirmed: frozenset[str] = frozenset()
        #: The trees to be mirrored again. The writer takes them out.
        self.changed: set[str] = set()
        #: The consumers of each provider as it was listed then, by root.
        self._consumers: dict[str, dict[ProviderRef, Allocations]] = {}
        #: The roots of each consumer.
        self._roots_of: dict[str, frozenset[str]] = {}
        self._polls = itertools.count()

    def tree_named(self, name: str) -> ProviderTree | None:
        return self.trees.get(self.roots.get(name, ""))

    def consumers_on(self, root: str) -> set[str]:
        return {uuid for some in self._consumers.get(root, {}).values() for uuid in some}

    def trees_of(self, consumers: Iterable[str]) -> set[str]:
        """The trees in which these were last seen."""
        return {root for uuid in consumers for root in self._roots_of.get(uuid, ())}

    def unseen_member_nodes(self, group: ServerGroup) -> list[Node]:
        """Where Nova says that a group has members, and no allocation is seen to be one's."""
        by_host = (self.directory.nodes_on([host]) for host in group.hosts)
        return [
            node
            for nodes in by_host
            if all(self.consumers_on(node.uuid).isdisjoint(group.members) for node in nodes)
            for node in nodes
        ]

    def update(self, providers: list[ProviderRef], services: dict[str, Service]) -> None:
        """Read the providers whose generations have changed, and the aggregates."""
        listings: dict[str, set[ProviderRef]] = defaultdict(set)
        for listed in providers:
            listings[listed.root].add(listed)
        trees = {root: tree for root, tree in self.trees.items() if root in listings}
        news = [some for root, some in listings.items() if not self._is_known(root, some)]
        fresh = {tree.uuid: tree for tree in filter(None, _in_parallel(self._read_tree, news))}
        trees |= fresh
        nodes = self._read_nodes(trees, services)
        self._update_directory(nodes, services)

        self.changed.update(fresh)
        self.trees = trees
        self.roots = {t.name: root for root, t in trees.items() if t.is_pool or root in nodes}
        for root in self._consumers.keys() - trees.keys():
            self._note_moves(root, self.consumers_on(root))
            del self._consumers[root]

    def read_aggregates(self) -> None:
        self._update_directory(self.directory.nodes, self.directory.services)

    def _update_directory(self, nodes: Mapping[str, Node], services: Mapping[str, Service]) -> None:
        before = self.directory
        after = NodeDirectory(
            nodes, services, self.compute.aggregates(), self.settings.default_zone
        )
        self.changed.update(
            node for node in nodes if before.fingerprint(node) != after.fingerprint(node)
        )
        if before.aggregates != after.aggregates:  # pools name them
            self.changed.update(root for root, tree in self.trees.items() if tree.is_pool)
        self.directory = after

    def read(self, roots: Collection[str]) -> list[Json]:
        """Nodes and pools as they are now, for `mirror_hosts`. One that has gone is left out."""
        before = {root: self.consumers_on(root) for root in roots}
        try:
            return list(filter(None, _in_parallel(self._read_one, roots)))
        finally:
            for root, consumers in before.items():
                self._note_moves(root, consumers ^ self.consumers_on(root))

    def _note_moves(self, root: str, came_or_went: Iterable[str]) -> None:
        """A move may show at only one of its ends, as when a resize is reverted."""
        for uuid in came_or_went:
            roots = self._roots_of.pop(uuid, frozenset()) ^ {root}
            self.changed.update(roots - {root})
            if roots:
                self._roots_of[uuid] = roots

    def _read_one(self, root: str) -> Json | None:
        tree = self._read_tree(self.placement.providers(in_tree=root))
        if not tree or (tree.uuid, tree.name) != (root, self.trees[root].name):
            return None
        try:
            described = self._read_pool(tree) if tree.is_pool else self._read_node(tree)
        except Rejected:
            self.changed.add(root)
            return None
        self.trees[root] = tree
        return described

    def _read_pool(self, tree: ProviderTree) -> Json:
        used = {uuid: self.placement.usages(uuid) for uuid in tree.providers}
        shares_with = list(map(self.directory.name_of, tree.aggregates))
        return {"report": tree.report(used) | {"shares_with": shares_with}}

    def _read_node(self, tree: ProviderTree) -> Json | None:
        if tree.uuid not in self.directory.nodes:
            return None
        known, found = self._consumers.get(tree.uuid, {}), {}
        for listed, inventories, *_ in tree.providers.values():
            # Nobody can have come to an empty provider without raising its generation.
            is_idle = not inventories or known.get(listed) == {}
            found[listed] = {} if is_idle else self.placement.consumers(listed.uuid)
        self._consumers[tree.uuid] = found
        allocations: dict[str, Allocations] = defaultdict(dict)
        for listed, consumers in found.items():
            for consumer, amounts in consumers.items():
                allocations[consumer][tree.path(listed.uuid)] = amounts
        entries = [{"id": uuid, "allocations": some} for uuid, some in allocations.items()]
        return self.directory.described(tree) | {"consumers": entries}

    def _is_known(self, root: str, listing: set[ProviderRef]) -> bool:
        return root in self.trees and self.trees[root].listing == listing

    def _read_tree(self, listing: Collection[ProviderRef]) -> ProviderTree | None:
        """None if it is going, or changing its shape. The next poll will tell."""
        old = self.trees.get(next(iter(listing)).root) if listing else None
        known = {provider.listed: provider for provider in old.providers.values()} if old else {}
        try:
            providers = [known.get(one) or self.placement.provider(one) for one in listing]
        except Rejected:
            return None
        return ProviderTree(providers) if providers else None

    def _read_nodes(
        self, trees: dict[str, ProviderTree], services: dict[str, Service]
    ) -> dict[str, Node]:
        before = self.directory
        nodes = {uuid: node for uuid, node in before.nodes.items() if uuid in trees}
        unknown = {root for root, tree in trees.items() if not (tree.is_pool or root in nodes)}
        down = {uuid for uuid, n in nodes.items() if not services.get(n.host, Service(False)).is_up}
        returned = {u for u in nodes.keys() - down if not before.service_of(nodes[u]).is_up}
        # An unknown node may be discovered at any time, and Ironic hands on a dead service's nodes.
        uncertain = sorted(unknown | down)
        start = next(self._polls) * _RECHECKS_IN_A_POLL % (len(uncertain) or 1)
        asked = {
            *(uncertain * 2)[start:][:_RECHECKS_IN_A_POLL],
            *returned,
            *(unknown - self.trees.keys()),
        }
        listed = self.compute.nodes() if len(asked) > _ASKED_ONE_BY_ONE else None
        found = _in_parallel(self.compute.node, asked) if listed is None else listed
        return nodes | {node.uuid: node for node in found if node and node.uuid in trees}


def _in_parallel(read: Callable[[T], R], items: Collection[T]) -> list[R]:
    if len(items) < 2:
        return list(map(read, items))
    with ThreadPoolExecutor(_READERS) as readers:
        try:
            return list(readers.map(read, items))
        finally:
            readers.shutdown(cancel_futures=True)  # in an outage, each would wait in vain
