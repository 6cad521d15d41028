"""Warns of what is valid in a fleet file, but may not be what its author meant."""

import math
from collections.abc import Iterator, Sequence, Set
from fnmatch import fnmatchcase

from scheduler.engine import metadata
from scheduler.engine.membership import Membership, is_pattern
from scheduler.model.parsing import suggest
from scheduler.model.policy import Fleet, Policy
from scheduler.service.nova_names import short_name

_NAMES_SHOWN = 5
_ISOLATION = "AggregateMultiTenancyIsolation"


def advise(fleet: Fleet, before: Policy, after: Policy, known: Sequence[str]) -> list[str]:
    """`known` are the hosts that there were before the file."""
    hosts = {*known, *(entry.name for entry in fleet.hosts)}
    return [
        *_unknown_hosts(fleet, hosts),
        *_unreadable_numbers(fleet, after),
        *_idle_weighers(fleet),
        *_reach(before, after, set(known), hosts),
    ]


def _unknown_hosts(fleet: Fleet, known: set[str]) -> Iterator[str]:
    folded = {name.lower() for name in known}
    lists = {f"aggregates.{name}.hosts": a.hosts for name, a in fleet.aggregates.items()}
    for field, entries in (lists | {"disabled": tuple(fleet.disabled)}).items():
        unknown = [
            entry
            for entry in entries
            if entry not in known
            and not (
                field in lists and is_pattern(entry) and any(fnmatchcase(h, entry) for h in known)
            )
        ]
        if unknown:
            slips = [entry for entry in unknown if entry.lower() in folded]
            first = slips + [entry for entry in unknown if entry.lower() not in folded]
            yield f"{field}: not known yet: {some(first)}{suggest(first[0], known)}"


def _unreadable_numbers(fleet: Fleet, policy: Policy) -> Iterator[str]:
    for name, aggregate in fleet.aggregates.items():
        own = metadata.pooled(policy, [name])
        for key, value in aggregate.metadata.items():
            if metadata.is_numeric(key) and math.isnan(metadata.smallest(own, key, math.nan)):
                yield (
                    f"aggregates.{name}.metadata.{key}: {value!r} is not a usable number, "
                    "so no aggregate sets that for its hosts"
                )


def _idle_weighers(fleet: Fleet) -> Iterator[str]:
    for name, stack in fleet.stacks.items():
        if stack.driver.name == "chance" and stack.weighers:
            yield f"stacks.{name}.weighers: the driver chance pays no heed to them"


def _reach(before: Policy, after: Policy, known: Set[str], hosts: Set[str]) -> Iterator[str]:
    if (before.aggregates, before.stacks) == (after.aggregates, after.stacks):
        return
    was, now = _Reach(before), _Reach(after)
    if opened := [host for host in sorted(known) if not _covers(was.of(host), now.of(host))]:
        yield f"more projects can now reach {some(opened)}"
    if unkept := [host for host in sorted(hosts) if now.is_unkept(host)]:
        yield f"{metadata.TENANTS_KEY} needs {_ISOLATION} in the stack of {some(unkept)}"


class _Reach:
    """Which projects can reach a host, under one policy."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._membership = Membership(policy)

    def of(self, host: str) -> set[str]:
        """Patterns for those projects."""
        reach: set[str] = set()
        for name in self._governing(host):
            accepts = self._policy.aggregate(name).accepts
            patterns = {"*"} if not accepts or accepts.projects is None else set(accepts.projects)
            if (tenants := self._tenants(host)) and self._isolates(name):
                patterns = {one for one in tenants if _covers(patterns, {one})}
            reach |= patterns
        return reach

    def is_unkept(self, host: str) -> bool:
        """Whether it is marked for some projects, but nothing keeps it for them."""
        return bool(self._tenants(host)) and not all(map(self._isolates, self._governing(host)))

    def _governing(self, host: str) -> Iterator[str]:
        return filter(self._policy.governs, self._membership.of(host))

    def _tenants(self, host: str) -> set[str]:
        return metadata.tenants(self._membership.metadata(self._membership.of(host)))

    def _isolates(self, aggregate: str) -> bool:
        filters = self._policy.stack_of(aggregate)[1].filters
        return any(short_name(entry.name) == _ISOLATION for entry in filters)


def _covers(old: set[str], new: set[str]) -> bool:
    return all(any(fnmatchcase(pattern, wide) for wide in old) for pattern in new - old)


def some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
