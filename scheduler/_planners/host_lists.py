"""Edits an aggregate's `hosts`, which has names, glob patterns and exceptions to those."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from scheduler._engine.fleet.membership import EXCEPT, is_pattern
from scheduler._model.input.parsing import suggest
from scheduler.errors import Conflict, NotFound


def with_hosts(aggregate: str, entries: Sequence[str], added: Sequence[str]) -> list[str]:
    """What is added lifts the exceptions that it covers."""
    exceptions = [entry[1:] for entry in entries if entry.startswith(EXCEPT)]
    lifted = {one for host in added for one in _matching(host, exceptions)}
    for exception in sorted(set(exceptions) - lifted):
        if barred := _matching(exception, added):
            raise Conflict(
                f"{barred[0]} is kept out of {aggregate!r} by {EXCEPT + exception!r}: remove that"
            )
    kept = [entry for entry in entries if not (entry.startswith(EXCEPT) and entry[1:] in lifted)]
    patterns = _patterns(kept)
    new = [host for host in added if not (host in lifted and _is_let_in(host, patterns))]
    return list(dict.fromkeys([*kept, *new]))


def without_hosts(
    aggregate: str, entries: Sequence[str], removed: Sequence[str], members: Collection[str]
) -> list[str]:
    """Any of its `members` that a pattern would still let in are kept out by an exception."""
    before, left = set(entries), dict.fromkeys(entries)
    admitting = [entry for entry in entries if not entry.startswith(EXCEPT)]
    patterns = _patterns(entries)
    for host in dict.fromkeys(removed):
        listed = _matching(host, admitting) if is_pattern(host) else []
        listed += [host] if host in left else []
        for entry in listed:
            left.pop(entry, None)
        patterns = [pattern for pattern in patterns if pattern in left]
        if any(_is_let_in(member, patterns) for member in _matching(host, members)):
            left[EXCEPT + host] = None
        elif not listed and host not in before and EXCEPT + host not in left:
            slip = suggest(host, [*left, *members])
            raise NotFound(f"aggregate {aggregate!r} does not list {host!r}{slip}")
    return list(left)


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    if not is_pattern(pattern):
        return [pattern] if pattern in names else []
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def _patterns(entries: Sequence[str]) -> list[str]:
    return [entry for entry in entries if is_pattern(entry) and not entry.startswith(EXCEPT)]


def _is_let_in(host: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(host, pattern) for pattern in patterns)
