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
        counted = {name: free + _total(included, name) for name, free in counts.items()}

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


def _total(claims: list[Claim], wanted: str) -> int:
    return sum(amount for claim in claims for _, name, amount in claim.parts() if name == wanted)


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
