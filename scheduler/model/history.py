"""Who made each version of the policy, and how two versions differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from scheduler.model.policy import Policy


@dataclass(frozen=True, slots=True)
class Authorship:
    author: str | None
    summary: str | None


class Difference(NamedTuple):
    path: tuple[str, ...]
    #: None where there was, or is, nothing.
    before: Any
    after: Any


def differences(before: Policy, after: Policy) -> list[Difference]:
    return list(_differences((), before.written(), after.written()))


def _differences(path: tuple[str, ...], before: Any, after: Any) -> Iterator[Difference]:
    if before == after:
        return
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for key in {**before, **after}:
            yield from _differences((*path, key), before.get(key), after.get(key))
    elif path[::2] == ("aggregates", "hosts") and len(path) == 3 and before and after:
        # The list may be thousands long, so only those that left or joined are shown.
        left, joined = sorted(set(before) - set(after)), sorted(set(after) - set(before))
        yield Difference(path, left or None, joined or None)
    else:
        yield Difference(path, before, after)
