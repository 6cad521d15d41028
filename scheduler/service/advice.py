"""Warns of what is valid in a fleet file, but may not be what its author meant."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from scheduler.engine.membership import Membership, is_pattern
from scheduler.engine.stack import read_multiplier
from scheduler.model.parsing import suggest
from scheduler.model.policy import Fleet, Policy

_NAMES_SHOWN = 5


def advise(fleet: Fleet, before: Policy, after: Policy, hosts: Sequence[str]) -> list[str]:
    """`hosts` are those that were known before the file."""
    return [
        *_unknown_hosts(fleet, {*hosts, *(entry.name for entry in fleet.hosts)}),
        *_unreadable_multipliers(fleet),
        *_wider_reach(before, after, hosts),
    ]


def _unknown_hosts(fleet: Fleet, known: set[str]) -> Iterator[str]:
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
            yield f"{field}: not known yet: {_some(unknown)}{suggest(unknown[0], known)}"


def _unreadable_multipliers(fleet: Fleet) -> Iterator[str]:
    for name, aggregate in fleet.aggregates.items():
        for key, value in aggregate.metadata.items():
            if key.endswith("_weight_multiplier") and read_multiplier([value]) is None:
                yield (
                    f"aggregates.{name}.metadata.{key}: {value!r} is not a number, "
                    "so its hosts keep the stack's multiplier"
                )


def _wider_reach(before: Policy, after: Policy, hosts: Sequence[str]) -> Iterator[str]:
    if before.aggregates == after.aggregates:
        return
    was, now = Membership(before), Membership(after)
    opened = [
        host
        for host in sorted(hosts)
        if not _covers(_projects(before, was.of(host)), _projects(after, now.of(host)))
    ]
    if opened:
        yield f"more projects can now reach {_some(opened)}"


def _projects(policy: Policy, aggregates: frozenset[str]) -> set[str]:
    """Patterns for the projects that can reach a host in these aggregates."""
    rules = [policy.aggregate(name).accepts for name in aggregates if policy.governs(name)]
    limits = [rule.projects if rule else None for rule in rules]
    return {pattern for limit in limits for pattern in (("*",) if limit is None else limit)}


def _covers(old: set[str], new: set[str]) -> bool:
    return all(any(fnmatchcase(pattern, wide) for wide in old) for pattern in new - old)


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
