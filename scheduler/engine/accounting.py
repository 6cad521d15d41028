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
    claims = _surely_held(claims)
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


def with_absences(
    record: HostRecord, claims: Collection[Claim], now: float, grace: float
) -> HostRecord:
    """The record noting the active claims that its report, which came `now`, leaves out."""
    listed = record.report and record.report.instances
    unlisted = {}
    if listed is not None:
        present = set(listed)
        unlisted = {
            claim.id: record.unlisted.get(claim.id, now)
            for claim in claims
            if claim.state == "active"
            and not claim.is_moving
            and claim.instance_uuid not in present
        }
    orphans = frozenset(key for key, since in unlisted.items() if now - since >= grace)
    return replace(record, unlisted=unlisted, orphans=orphans)


def _surely_held(claims: Collection[Claim]) -> list[Claim]:
    """Of an instance that is being resized in place, only what it has in both sizes.

    The node does not say which size it counted, and the larger would explain away other use.
    """
    ends = {(claim.instance_uuid, claim.move): claim for claim in claims if claim.is_moving}
    held = []
    for claim in claims:
        source, new = (ends.get((claim.instance_uuid, end)) for end in ("source", "destination"))
        if not (source and new):
            held.append(claim)
        elif claim is source:
            common: Allocations = {}
            for path, name, amount in source.parts():
                both = min(amount, new.allocations.get(path, {}).get(name, 0))
                common.setdefault(path, {})[name] = both
            held.append(replace(source, allocations=common))
    return held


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
