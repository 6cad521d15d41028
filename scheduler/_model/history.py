"""Who made each version of the policy, and how two versions differ."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from scheduler._model.policy import Policy
from scheduler._model.stacks import BUILT_IN

#: The entries under `hosts:` that changed, as written before and after. None is no entry.
HostEdits = dict[str, tuple[Any, Any]]


@dataclass(frozen=True, slots=True)
class Authorship:
    author: str | None
    summary: str | None


class Difference(NamedTuple):
    path: tuple[str, ...]
    #: None where there was, or is, nothing.
    before: Any
    after: Any


def differences(before: Policy, after: Policy, hosts: HostEdits) -> list[Difference]:
    old, new = (
        policy.written() | {"hosts": {name: pair[side] for name, pair in sorted(hosts.items())}}
        for side, policy in enumerate((before, after))
    )
    # To define a built-in stack is to replace it, and should show what that loses.
    for written, policy in ((old, before), (new, after)):
        written["stacks"] |= {name: policy.stack(name).written() for name in BUILT_IN}
        written.setdefault("pci_aliases", {})
        written["private"] = policy.model_dump(mode="json", include={"private"})["private"]
    return list(_differences((), old, new))


def combined(steps: Iterable[HostEdits]) -> HostEdits:
    """What these edits, oldest first, come to."""
    total: HostEdits = {}
    for step in steps:
        for name, (before, after) in step.items():
            total[name] = total[name][0] if name in total else before, after
    return {name: pair for name, pair in total.items() if pair[0] != pair[1]}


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
