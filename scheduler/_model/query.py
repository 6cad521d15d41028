"""A query: groups of amounts, and what is asked of the providers that serve them."""

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from scheduler._model.amounts import Amounts


class Terms(NamedTuple):
    """A condition on a set of traits, or of aggregates."""

    #: One name of each of these must be there.
    wanted: tuple[frozenset[str], ...] = ()
    forbidden: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.wanted or self.forbidden)

    def __and__(self, other: "Terms") -> "Terms":
        return Terms(self.wanted + other.wanted, self.forbidden | other.forbidden)

    def hold_for(self, names: Set[str]) -> bool:
        return self.forbidden.isdisjoint(names) and not any(map(names.isdisjoint, self.wanted))

    def check(self, field: str) -> None:
        for alternatives in self.wanted:
            if alternatives <= self.forbidden:
                names = " or ".join(sorted(alternatives))
                raise ValueError(f"{field}: {names} is both required and forbidden")


ANY = Terms()


class RequestGroup(NamedTuple):
    amounts: Amounts
    traits: Terms = ANY
    member_of: Terms = ANY
    #: A host or a pool, by name.
    in_tree: str | None = None


class SameSubtree(NamedTuple):
    inside: tuple[str, ...]
    outside: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Query:
    #: By suffix, which is empty for the unsuffixed group.
    groups: dict[str, RequestGroup]
    same_subtree: tuple[SameSubtree, ...] = ()
    can_split: tuple[frozenset[str], ...] = ()
    isolate: bool = False
    root_required: Terms = ANY
    limit: int | None = None

    def __post_init__(self) -> None:
        self.root_required.check("root_required")
        tied = {name for rule in self.same_subtree for name in rule.inside + rule.outside}
        for suffix, group in self.groups.items():
            group.traits.check(f"required{suffix}")
            group.member_of.check(f"member_of{suffix}")
            if not group.amounts and not suffix:
                raise ValueError("required, member_of and in_tree need resources beside them")
            if not group.amounts and suffix not in tied:
                raise ValueError(f"group {suffix} has no resources, so a same_subtree must name it")

    def totals(self) -> Amounts:
        totals: Amounts = {}
        for group in self.groups.values():
            for name, amount in group.amounts.items():
                totals[name] = totals.get(name, 0) + amount
        return totals
