"""Folds a host's new description into its record.

Foreign use is settled here, once, against the claims of the moment. Were it worked out afresh
later, confirming a claim would explain away use that the node saw before the instance existed.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from scheduler._engine.fleet.inventory import InventoryKey, charge, counts_of, usages_of
from scheduler._model.amounts import Allocations, Countable, thousandths
from scheduler._model.claim import Claim
from scheduler._model.mirror import Mirror
from scheduler._model.records import HostRecord, NewClaim
from scheduler._model.report import Report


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
    if record.mirror:
        return replace(record, report=report.content(), down=False)  # the mirror does the counting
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
    # Filled in below, since it is worked out from the rest of the record.
    foreign: Allocations = {}
    heard = replace(
        record,
        report=report.content(),
        down=False,
        counted=counted,
        foreign=foreign,
        provisional={},
        new_claims={},
    )
    heard = _dated(record, heard, countable, revision)
    if counts or heard.appeared or not all(c.adds_up_on(record.name) for c in included):
        unexplained = _left_by_charging(heard, included, countable)
    else:
        unexplained = _left_by_subtracting(report, included)
    foreign.update(_by_path(unexplained))
    return heard


def with_new_claims(
    before: HostRecord,
    heard: HostRecord,
    claims: Collection[Claim],
    countable: Countable,
    now: float,
    grace: float,
) -> HostRecord:
    """`heard`, keeping the foreign use of `before` that only new claims would explain away.

    A report with no instances does not say whose use it shows. So a claim counts as started only
    once use has risen to cover it, or after `grace`. Several are covered together or not at all,
    since a rise does not say which of them has started.
    """
    if heard.mirror or heard.listed is not None:
        return heard
    new = _new_claims(before, claims, now, grace)
    usages = usages_of(heard, countable) if new else {}
    if not any(usage.reported for usage in usages.values()):
        return heard
    earlier = usages_of(before, countable)
    # What was put down to a pending claim is somebody else's, if that claim is gone.
    pending = {key for key, one in before.new_claims.items() if one.since is None}
    provisional = before.provisional if pending <= {claim.id for claim in claims} else {}
    left_by_all = _left_by_charging(heard, claims, countable)
    left_by_started = _left_by_charging(heard, [_started(c, new) for c in claims], countable)

    certain, covered = {}, set()
    for (path, resource_class), usage in usages.items():
        place = path, resource_class
        old = earlier.get(place)
        known = old.foreign - provisional.get(path, {}).get(resource_class, 0) if old else 0
        certain[place] = max(0, left_by_all[place], min(known, left_by_started[place]))
        # Use that has only stayed level may still be that of an instance just released.
        has_risen = not (old and known) or usage.reported > old.reported
        if has_risen and left_by_all[place] >= known:
            covered.add(place)
    for claim in claims:
        if claim.id in new and claim.move != "source":
            awaited = tuple(place for place in new[claim.id].awaited if place not in covered)
            new[claim.id] = replace(new[claim.id], awaited=awaited)
    return replace(
        heard,
        foreign=_by_path({place: max(usages[place].foreign, n) for place, n in certain.items()}),
        provisional=_by_path({place: usages[place].foreign - n for place, n in certain.items()}),
        new_claims=new,
    )


def with_mirror(
    record: HostRecord,
    mirror: Mirror,
    unclaimed: Mapping[InventoryKey, int],
    countable: Countable,
    revision: int,
) -> HostRecord:
    """The record after a gateway described the host."""
    described = replace(
        record,
        mirror=mirror,
        foreign=_by_path(unclaimed),
        provisional={},
        new_claims={},
        unlisted={},
        orphans=frozenset(),
    )
    return _dated(record, described, countable, revision)


def with_absences(
    record: HostRecord, claims: Collection[Claim], now: float, grace: float
) -> HostRecord:
    """The record noting the lasting claims that its report, which came `now`, leaves out."""
    listed = None if record.mirror else record.listed
    unlisted = {}
    if listed is not None:
        present = set(listed)
        unlisted = {
            claim.id: record.unlisted.get(claim.id, now)
            for claim in claims
            if (claim.state == "active" or claim.is_moving) and claim.instance_uuid not in present
        }
    orphans = frozenset(key for key, since in unlisted.items() if now - since >= grace)
    if (unlisted, orphans) == (record.unlisted, record.orphans):
        return record
    return replace(record, unlisted=unlisted, orphans=orphans)


def _new_claims(
    record: HostRecord, claims: Collection[Claim], now: float, grace: float
) -> dict[str, NewClaim]:
    new = {}
    for claim in claims:
        noted, since = record.new_claims.get(claim.id), None
        if claim.state == "active" and not claim.is_moving:
            # With no note, it may have been confirmed as late as it could be.
            since = noted.since if noted else min(now, claim.starts_at + grace)
            since = now if since is None else since
        if since is None or now - since < grace:
            places = tuple((path, resource_class) for path, resource_class, _ in claim.parts())
            # An instance may leave the source of its move at any moment.
            awaited = noted.awaited if noted and claim.move != "source" else places
            new[claim.id] = NewClaim(since, awaited)
        elif now < claim.starts_at + 2 * grace:
            new[claim.id] = NewClaim(since, ())  # or it would pass for new again
    return new


def _started(claim: Claim, new: Mapping[str, NewClaim]) -> Claim:
    """As much of it as the host is known to use."""
    if claim.id not in new or not (awaited := new[claim.id].awaited):
        return claim
    seen = {(path, name): n for path, name, n in claim.parts() if (path, name) not in awaited}
    return replace(claim, allocations=_by_path(seen), whole=False)


def _by_path(amounts: Mapping[InventoryKey, int]) -> Allocations:
    allocations: Allocations = {}
    for (path, resource_class), amount in amounts.items():
        if amount > 0:
            allocations.setdefault(path, {})[resource_class] = amount
    return allocations


def _left_by_charging(
    record: HostRecord, claims: Collection[Claim], countable: Countable
) -> dict[InventoryKey, int]:
    usages = usages_of(record, countable)
    charge(usages, claims)
    return {place: usage.reported - usage.claimed for place, usage in usages.items()}


def _left_by_subtracting(report: Report, claims: list[Claim]) -> dict[InventoryKey, int]:
    """The same at a third of the cost, where all use is under `used` and claims simply add up."""
    left = {}
    for path, provider, _ in report.walk():
        for resource_class, amount in provider.used.items():
            left[path, resource_class] = thousandths(amount)
    for claim in claims:
        for path, resource_class, amount in claim.parts():
            if (place := (path, resource_class)) in left:
                left[place] -= amount
    return left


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


def _has_same_inventories(one: Report, other: Report, countable: Countable) -> bool:
    has_same_counts = counts_of(one, countable).keys() == counts_of(other, countable).keys()
    return has_same_counts and one.has_the_classes_of(other)


def _dated(old: HostRecord, new: HostRecord, countable: Countable, revision: int) -> HostRecord:
    """`new`, noting when each of its inventories appeared."""
    before, after = old.source, new.source
    if before is None or after is None or _has_same_inventories(before, after, countable):
        return new
    known = usages_of(old, countable)
    appeared: dict[str, dict[str, int]] = {}
    for place in usages_of(new, countable):
        since = known[place].appeared if place in known else revision
        if since:
            appeared.setdefault(place[0], {})[place[1]] = since
    return replace(new, appeared=appeared)
