"""Folds a host's new description into its record.

Foreign use is settled here, once, against the claims of the moment. Were it worked out afresh
later, confirming a claim would explain away use that the node saw before the instance existed.
"""

from collections.abc import Collection
from dataclasses import replace

from scheduler.engine.stock import charge, stocks_of
from scheduler.model.amounts import Allocations, Countable
from scheduler.model.claim import Claim
from scheduler.model.records import HostRecord
from scheduler.model.report import Report


def with_declaration(
    record: HostRecord, entry: Report, countable: Countable, revision: int
) -> HostRecord:
    """The record after a fleet file described the host."""
    return _dated(record, replace(record, declared=entry.content()), countable, revision)


def with_broadcast(
    record: HostRecord,
    report: Report,
    claims: Collection[Claim],
    countable: Countable,
    revision: int,
) -> HostRecord:
    """The record after the host, which has `claims`, broadcast `report`."""
    counts = report.counts(countable)
    if report.instances is None:
        included = [claim for claim in claims if claim.state == "active"]
        counted = {name: max(free, record.counted.get(name, 0)) for name, free in counts.items()}
    else:
        listed = set(report.instances)
        included = [claim for claim in claims if claim.instance_uuid in listed]
        counted = {name: _capacity(included, name, free) for name, free in counts.items()}

    # A count that one report leaves out is not forgotten.
    counted = record.counted | counted
    heard = replace(record, report=report.content(), down=False, counted=counted, foreign={})
    heard = _dated(record, heard, countable, revision)
    stocks = stocks_of(heard, countable)
    charge(stocks, included)
    foreign: Allocations = {}
    for (path, resource_class), stock in stocks.items():
        if stock.reported > stock.claimed:
            foreign.setdefault(path, {})[resource_class] = stock.reported - stock.claimed
    return replace(heard, foreign=foreign)


def with_absences(
    record: HostRecord, claims: Collection[Claim], now: float, grace: float
) -> HostRecord:
    """The record noting the lasting claims that its report, which came `now`, leaves out."""
    listed = record.report and record.report.instances
    unlisted = {}
    if listed is not None:
        present = set(listed)
        unlisted = {
            claim.id: record.unlisted.get(claim.id, now)
            for claim in claims
            if (claim.state == "active" or claim.is_moving) and claim.instance_uuid not in present
        }
    orphans = frozenset(key for key, since in unlisted.items() if now - since >= grace)
    return replace(record, unlisted=unlisted, orphans=orphans)


def _capacity(listed: list[Claim], wanted: str, free: int) -> int:
    """How many a node has, that counts `free` and lists these claims' instances. Never too many."""
    sizes: dict[str, list[int]] = {}
    for claim in listed:
        amount = sum(amount for _, name, amount in claim.parts() if name == wanted)
        if claim.whole:
            # It holds all that there are, whether or not the node counts them as in use.
            return max(free, amount)
        sizes.setdefault(claim.instance_uuid, []).append(amount)
    # An instance that is being resized in place has two sizes, and the node counted only one.
    return free + sum(map(min, sizes.values()))


def _dated(old: HostRecord, new: HostRecord, countable: Countable, revision: int) -> HostRecord:
    """`new`, noting when each of its stocks appeared."""
    if old.source is None or old.source == new.source:
        return new
    known = stocks_of(old, countable)
    appeared: dict[str, dict[str, int]] = {}
    for place in stocks_of(new, countable):
        since = known[place].appeared if place in known else revision
        if since:
            appeared.setdefault(place[0], {})[place[1]] = since
    return replace(new, appeared=appeared)
