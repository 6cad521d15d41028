"""A host's providers and its pools', by number. A set of them is the bits of an int."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from scheduler.engine.host import Outline
from scheduler.engine.stock import Offer

Providers = int


class Tree(NamedTuple):
    """All that a query can tell about a host or a pool. So equal trees share one answer."""

    outline: Outline
    #: Those that the query names.
    aggregates: frozenset[str]
    #: Only if the query names it.
    name: str | None


class Forest:
    """Parents come before their children, and the host's tree before the pools'."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self.trees = trees
        self.tree_of: list[int] = []
        self.parents: list[int | None] = []
        self.traits: list[frozenset[str]] = []
        self.offers: list[dict[str, Offer]] = []
        self.sound: Providers = 0
        for number, tree in enumerate(trees):
            first = len(self.parents)
            for at, provider in enumerate(tree.outline, first):
                self.tree_of.append(number)
                self.parents.append(None if provider.parent is None else first + provider.parent)
                self.traits.append(provider.traits)
                self.offers.append(dict(provider.offers))
                self.sound |= (not provider.is_faulty) << at
        self.size = len(self.parents)
        self._free: dict[str, dict[int, int]] = defaultdict(dict)
        for at, offers in enumerate(self.offers):
            for name, offer in offers.items():
                self._free[name][at] = offer.free
        self._offering: dict[str, Providers] = {}
        self.roots = [at for at, parent in enumerate(self.parents) if parent is None]
        self.children: list[list[int]] = [[] for _ in self.parents]
        #: Each provider, with all those below it.
        self.under: list[Providers] = [1 << at for at in range(self.size)]
        for at in reversed(range(self.size)):
            if (parent := self.parents[at]) is not None:
                self.children[parent].append(at)
                self.under[parent] |= self.under[at]

    def free(self, resource_class: str, providers: Providers = -1) -> int:
        free = self._free[resource_class]
        return sum(free[at] for at in members(providers & self.offering(resource_class)))

    def offering(self, resource_class: str) -> Providers:
        if resource_class not in self._offering:
            self._offering[resource_class] = set_of(self._free[resource_class])
        return self._offering[resource_class]

    def having(self, traits: frozenset[str]) -> Providers:
        return set_of(at for at, own in enumerate(self.traits) if not traits.isdisjoint(own))

    def lineage(self, at: int | None) -> Iterator[int]:
        """A provider and those above it, from the bottom up."""
        while at is not None:
            yield at
            at = self.parents[at]


def set_of(numbers: Iterable[int]) -> Providers:
    providers = 0
    for at in numbers:
        providers |= 1 << at
    return providers


def members(providers: Providers) -> list[int]:
    found = []
    while providers:
        found.append((providers & -providers).bit_length() - 1)
        providers &= providers - 1
    return found


def union(sets: Iterable[Providers]) -> Providers:
    providers = 0
    for some in sets:
        providers |= some
    return providers
