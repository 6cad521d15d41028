"""A host's providers and its pools', by number. A set of them is the bits of an int."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.layout import Layout
from scheduler._engine.fleet.stock import Offer

Providers = int


class Tree(NamedTuple):
    """All that a query can tell about a host or a pool. So equal trees share one answer."""

    layout: Layout
    #: For each of its slots.
    free: tuple[int, ...]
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
        #: The providers of each class.
        self.offering: dict[str, Providers] = defaultdict(int)
        for number, (layout, free, _, _) in enumerate(trees):
            first = len(self.parents)
            for at, (parent, traits, is_faulty) in enumerate(layout.providers, first):
                self.tree_of.append(number)
                self.parents.append(None if parent is None else first + parent)
                self.traits.append(traits)
                self.offers.append({})
                self.sound |= (not is_faulty) << at
            for (at, name, (_, least, step, most)), amount in zip(layout.slots, free, strict=True):
                self.offers[first + at][name] = Offer(amount, least, step, most)
                self.offering[name] |= 1 << first + at
        self.size = len(self.parents)
        self.roots = [at for at, parent in enumerate(self.parents) if parent is None]
        self.children: list[list[int]] = [[] for _ in self.parents]
        #: Each provider, with all those below it.
        self.under: list[Providers] = [1 << at for at in range(self.size)]
        for at in reversed(range(self.size)):
            if (parent := self.parents[at]) is not None:
                self.children[parent].append(at)
                self.under[parent] |= self.under[at]

    def free(self, resource_class: str, providers: Providers = -1) -> int:
        free = 0
        for at in members(providers & self.offering[resource_class]):
            free += self.offers[at][resource_class].free
        return free

    def having(self, traits: frozenset[str]) -> Providers:
        return set_of(at for at, own in enumerate(self.traits) if not traits.isdisjoint(own))

    def lineage(self, at: int | None) -> Iterator[int]:
        """A provider and those above it, from the bottom up."""
        while at is not None:
            yield at
            at = self.parents[at]


def layout_of(host: Host) -> Layout:
    return host.layout


def set_of(numbers: Iterable[int]) -> Providers:
    providers = 0
    for at in numbers:
        providers |= 1 << at
    return providers


@functools.lru_cache(maxsize=1024)
def members(providers: Providers) -> tuple[int, ...]:
    found = []
    while providers:
        found.append((providers & -providers).bit_length() - 1)
        providers &= providers - 1
    return tuple(found)


def union(sets: Iterable[Providers]) -> Providers:
    providers = 0
    for some in sets:
        providers |= some
    return providers
