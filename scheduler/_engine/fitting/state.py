"""How far a search has got. It keeps only what can still matter, so that more states are equal."""

from collections.abc import Iterator
from typing import NamedTuple

from scheduler._engine.fitting.forest import Providers
from scheduler._model.needs import Need

#: A kind of note, and a number and a text that tell it from others of its kind.
Key = tuple[str, int, str]


class Taking(NamedTuple):
    need: int
    provider: int
    resource_class: str
    amount: int


class State(NamedTuple):
    #: How many steps have been taken.
    depth: int
    sets: dict[Key, Providers]
    #: An amount for each provider.
    sums: dict[Key, tuple[int, ...]]
    takings: tuple[Taking, ...]

    def columns(self, size: int) -> Iterator[tuple[int, ...]]:
        """Each note, as a value for each provider."""
        yield from (self.sums[key] for key in sorted(self.sums))
        for key in sorted(self.sets):
            yield tuple(self.sets[key] >> at & 1 for at in range(size))


def allowed(need: int) -> Key:
    """Who may still serve the need, once a subtree has narrowed that."""
    return "allowed", need, ""


def must(need: int) -> Key:
    """Who has to serve it, being the top of a subtree or having a required trait."""
    return "must", need, ""


def taken(resource_class: str) -> Key:
    return "taken", 0, resource_class


def taken_by(owner: int, resource_class: str) -> Key:
    """What one instance has, which `max_unit` limits."""
    return "taken by", owner, resource_class


def sliced(need: Need, resource_class: str) -> Key:
    """What its group's slices come to, which `min_unit` and `step_size` bind."""
    return "sliced", need.owner, f"{need.group} {resource_class}"


def occupied(owner: int, rule: str, group: str = "") -> Key:
    """Who serves any of the groups that a rule keeps apart, or just this one of them."""
    return "occupied", owner, f"{rule} {group}"


def sums_of(need: Need, resource_class: str) -> list[Key]:
    """The sums that grow by what a need takes."""
    keys = [taken(resource_class), taken_by(need.owner, resource_class)]
    return [*keys, sliced(need, resource_class)] if need.is_slice else keys


def sets_of(need: Need) -> list[Key]:
    """The sets that a need's providers join."""
    groups = ("", need.group)
    return [occupied(need.owner, need.apart, group) for group in groups] if need.apart else []
