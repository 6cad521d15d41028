"""Every host of the fleet, as rows that filters and weighers read by the column."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.engine.columns import Coded, Column, H, Mask, Numbers, Recent, Rows
from scheduler.engine.host import Host
from scheduler.engine.membership import Membership
from scheduler.engine.metadata import Metadata, ratios, smallest
from scheduler.engine.mix import Mix
from scheduler.engine.roster import Roster
from scheduler.model.amounts import Countable
from scheduler.model.claim import Claim
from scheduler.model.policy import Policy
from scheduler.model.records import HostRecord

_COLUMNS_KEPT = 128
_COLUMNS_KEPT_FRESH = 16
_ROWS_AT_ONCE = 500
_NEW_HOST = "new, and not enabled yet"


class HostTable:
    def __init__(self, countable: Countable, hierarchy: Sequence[str]) -> None:
        self.countable = countable
        #: The topology levels that lie one inside another, from the top down.
        self.hierarchy = tuple(hierarchy)
        self.mixes: dict[str, Mix] = defaultdict(Mix)
        self.policy = Policy()
        self.membership = Membership(self.policy)
        self.hosts: list[Host] = []
        self._rows: dict[str, int] = {}
        self._by_name: Rows = np.empty(0, np.intp)
        self._numbers: Recent[Column] = Recent(_COLUMNS_KEPT)
        self._facts: Recent[Coded[Any]] = Recent(_COLUMNS_KEPT)
        self._fact_keys: Counter[str] = Counter()
        self._hosts_of_instance: dict[str, tuple[str, ...]] = {}
        self._levels: Counter[str] = Counter()
        self._intricate: Counter[str] = Counter()
        #: By project and name.
        self._groups: dict[tuple[str | None, str], Roster] = defaultdict(Roster)
        #: The pools that serve each aggregate, and under None all of them.
        self._pools: dict[str | None, dict[str, Host]] = defaultdict(dict)

    def get(self, name: str) -> Host | None:
        return self.hosts[self._rows[name]] if name in self._rows else None

    def row(self, host: Host) -> int:
        return self._rows[host.name]

    def row_named(self, name: str) -> int:
        return self._rows[name]

    def set_policy(self, policy: Policy) -> None:
        before, self.policy = self.policy, policy
        self._facts.pop("enabled", None)
        if (policy.aggregates, policy.private) == (before.aggregates, before.private):
            return
        self.membership = Membership(policy)
        self._facts.pop("aggregates", None)
        for host in self.hosts:
            metadata = self._metadata_of(host.record)
            has_new_ratios = metadata != host.metadata and ratios(metadata) != ratios(host.metadata)
            if has_new_ratios or host.is_private != (host.name in self.membership.private):
                self.describe(host.record)
            else:
                host.metadata = metadata

    def describe(self, record: HostRecord) -> None:
        """Add a host, or replace its description. Its claims stay."""
        old = self.get(record.name)
        is_private = record.name in self.membership.private
        host = Host(record, self.countable, self._metadata_of(record), is_private, old)
        row = self._rows.setdefault(record.name, len(self.hosts))
        self.hosts[row : row + 1] = [host]
        self._recount(old, host)
        for facts in self._facts.values():
            facts.stale.add(row)
        self._changed(host, host.instances.keys() ^ (old.instances.keys() if old else set()))

    def remove(self, name: str) -> None:
        """Take out a host that has no claims. The rows after it move up, so columns start anew."""
        host = self.hosts[self._rows[name]]
        listed, host.instances = host.instances, {}
        self._changed(host, listed)
        self._recount(host, None)
        self.hosts.remove(host)
        self._rows = {other.name: row for row, other in enumerate(self.hosts)}
        self._by_name = np.empty(0, np.intp)
        self._numbers.clear()
        self._facts.clear()

    def change_claims(self, put: Iterable[Claim] = (), drop: Iterable[Claim] = ()) -> None:
        """Drops come first, so a claim may be dropped from one host and put on another."""
        changes: dict[str, tuple[list[Claim], list[Claim]]] = defaultdict(lambda: ([], []))
        for claim in drop:
            for name in self._places_of(claim):
                changes[name][1].append(claim)
            self._strike(claim)
        for claim in put:
            places = self._places_of(claim)
            for name in places:
                changes[name][0].append(claim)
            if old := self.hosts[self._rows[claim.host]].alike(claim).get(claim.id):
                for name in set(self._places_of(old)).difference(places):
                    changes[name][1].append(old)
            self._enrol(claim)
        for name, (to_put, to_drop) in changes.items():
            host = self.hosts[self._rows[name]]
            host.change_claims(to_put, to_drop)
            self._changed(host, [claim.instance_uuid for claim in to_put + to_drop])

    def without(self, claims: Collection[Claim]) -> contextlib.AbstractContextManager[None]:
        """For a while, as if these claims' instances were not there, nor listed by their hosts."""
        return self._without(claims) if claims else contextlib.nullcontext()

    @contextlib.contextmanager
    def _without(self, claims: Collection[Claim]) -> Iterator[None]:
        self.change_claims(drop=claims)
        places = {(self.hosts[self._rows[claim.host]], claim.instance_uuid) for claim in claims}
        listed = [(host, uuid, n) for host, uuid in places if (n := host.instances.pop(uuid, 0))]
        for host, uuid, _ in listed:
            self._changed(host, [uuid])
        try:
            yield
        finally:
            for host, uuid, reasons in listed:
                host.instances[uuid] = host.instances.get(uuid, 0) + reasons
            self.change_claims(put=claims)

    @contextlib.contextmanager
    def confined(self, lease: str, holds: Collection[Claim]) -> Iterator[None]:
        """For a while, a lease's hosts and all pools offer only what is left of its holds.

        The holds themselves must be out of the table.
        """
        shares: dict[str, list[Claim]] = {pool: [] for pool in self._pools[None]}
        for hold in holds:
            for name in hold.pools if hold.whole else hold.places:
                shares.setdefault(name, []).append(hold.portion(name))
        hosts = list(filter(None, map(self.get, shares)))
        try:
            for host in hosts:
                host.confine((lease, shares[host.name]))
                self._changed(host, ())
            yield
        finally:
            for host in hosts:
                host.confine(None)
                self._changed(host, ())

    def numbers(self, key: Hashable, read: Callable[[Host], float]) -> Numbers:
        """A number for each host, read again when the host or its claims change."""
        column = self._numbers.recall(key) or self._numbers.keep(key, Column(read, np.float64))
        return column.refresh(self.hosts)

    def objects(self, key: Hashable, read: Callable[[Host], object]) -> NDArray[np.object_]:
        """As `numbers`, for any kind of value."""
        column = self._numbers.recall(key) or self._numbers.keep(key, Column(read, np.object_))
        return column.refresh(self.hosts)

    def facts(self, key: Hashable, read: Callable[[Host], H]) -> Coded[H]:
        """A value for each host that no claim can alter, read again when its description does."""
        facts = self._facts.recall(key)
        if not facts or facts.is_bloated:
            facts = self._facts.keep(key, Coded(read))
        if facts.stale or len(facts.codes) != len(self.hosts):
            facts.refresh(self.hosts)
        return facts

    def refresh(self) -> None:
        """Bring the columns that were last used up to date, so that the next call need not."""
        caches: tuple[Recent[Any], ...] = self._numbers, self._facts
        columns = [
            (cache, key, column)
            for cache in caches
            for key, column in list(cache.items())[-_COLUMNS_KEPT_FRESH:]
            if column.stale
        ]
        for cache, key, column in columns:
            try:
                column.refresh(self.hosts)
                if isinstance(column, Coded) and column.is_bloated:
                    del cache[key]
            except Exception:
                del cache[key]  # the next call that reads it will fail, and name the plugin

    def free(self, resource_class: str) -> Numbers:
        return self.numbers(("free", resource_class), lambda host: host.free(resource_class))

    def up(self) -> Mask:
        return self.facts("up", lambda host: not host.record.down).where(True, bool)

    def enabled(self) -> Mask:
        return self.facts("enabled", lambda host: not self.why_disabled(host)).where(True, bool)

    def public(self) -> Mask:
        return self.facts("public", lambda host: not host.is_private).where(True, bool)

    def why_disabled(self, host: Host) -> str | None:
        unadmitted = _NEW_HOST if host.record.awaits_enabling else None
        return self.policy.disabled.get(host.name, unadmitted)

    def aggregates(self) -> Coded[frozenset[str]]:
        return self.facts("aggregates", self.aggregates_of)

    def aggregates_of(self, host: Host) -> frozenset[str]:
        """A pool is in those that it names, whatever lists or patterns it would match."""
        return self.membership.of(host.name) if host.shares_with is None else host.shares_with

    def members(self, aggregate: str) -> Mask:
        return self.aggregates().where(("in", aggregate), lambda names: aggregate in names)

    def destinations(self, aggregate: str) -> Mask:
        """Its members other than pools."""
        members = self.members(aggregate)
        pools = self._pools.get(aggregate)
        return members & ~self.named(pools) if pools else members

    def aggregates_with(self, hosts: Mask | None) -> frozenset[str]:
        """Those that have a destination among these hosts, or with None among all."""
        if pools := self._pools[None]:
            hosts = ~self.named(pools) if hosts is None else hosts & ~self.named(pools)
        return frozenset[str]().union(*self.aggregates().distinct(hosts))

    def pools_in(self, aggregates: Iterable[str] | None) -> Collection[Host]:
        """The pools that serve any of these, or with None all pools."""
        if aggregates is None or not self._pools[None]:
            return self._pools[None].values()
        return {pool: None for name in aggregates for pool in self._pools.get(name, {}).values()}

    def where_metadata(self, question: Hashable, holds: Callable[[Metadata], bool]) -> Mask:
        """The hosts whose metadata `holds`. Equal `question`s must mean the same test."""
        return self.aggregates().where(question, lambda of: holds(self.membership.metadata(of)))

    def setting(self, key: str, default: float) -> Numbers | float:
        """Each host's smallest metadata value for `key`; just the default, if none has any."""
        if not self.membership.sets(key):
            return default
        return self.aggregates().map(
            ("setting", key, default),
            lambda of: smallest(self.membership.metadata(of), key, default),
        )

    def named(self, names: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.hosts), np.bool_)
        mask[[self._rows[name] for name in names if name in self._rows]] = True
        return mask

    def located(self, level: str, name: str) -> Mask:
        names = self.facts(("topology", level), lambda host: host.topology.get(level))
        return names.where(name, lambda own: own == name)

    def running(self, instances: Iterable[str]) -> Mask:
        """The hosts that list, or hold a claim for, any of these instances."""
        return self.named(name for instance in instances for name in self.hosts_of(instance))

    def hosts_of(self, instance: str) -> tuple[str, ...]:
        names, pools = self._hosts_of_instance.get(instance, ()), self._pools[None]
        names = tuple(name for name in names if name not in pools) if pools else names
        return self._believed(instance, names) if names[1:] else names

    def roster(self, project_id: str | None, group: str) -> Roster:
        return self._groups.get((project_id, group)) or Roster()

    @property
    def levels(self) -> Collection[str]:
        """The topology levels that any host has."""
        return self._levels.keys()

    def is_reported(self, capability: str) -> bool:
        return self._fact_keys[capability] > 0

    def is_simple(self, resource_class: str) -> bool:
        """Whether any whole amount that a host has free is on one provider, which will give it."""
        return not self._pools[None] and resource_class not in self._intricate

    def rows(self, mask: Mask) -> Rows:
        """The rows in `mask` by host name, an order that all workers agree on."""
        by_name = self._in_order()
        return by_name.compress(mask.take(by_name))

    def each_row(self, mask: Mask) -> Iterator[int]:
        """As `rows`, for one who may want only the first few."""
        by_name = self._in_order()
        for start in range(0, len(by_name), _ROWS_AT_ONCE):
            some = by_name[start : start + _ROWS_AT_ONCE]
            yield from some[mask[some]].tolist()

    def _in_order(self) -> Rows:
        if len(self._by_name) != len(self.hosts):
            self._by_name = np.array([self._rows[name] for name in sorted(self._rows)], np.intp)
        return self._by_name

    def _believed(self, instance: str, names: tuple[str, ...]) -> tuple[str, ...]:
        """A host that only lists it has a leftover, unless the claim's own host denies it."""
        hosts = [self.hosts[self._rows[name]] for name in names]
        if not any(host.vouches_for(instance) for host in hosts):
            return names
        return tuple(h.name for h in hosts if any(c.instance_uuid == instance for c in h.binding()))

    def _places_of(self, claim: Claim) -> list[str]:
        places = [claim.host]
        for path in claim.allocations:
            # While the log is replayed over a snapshot, a claim may name a pool deleted since.
            if (root := path.partition("/")[0]) not in places and root in self._rows:
                places.append(root)
        return places

    def _enrol(self, claim: Claim) -> None:
        if claim.group_name is not None:
            self._groups[claim.project_id, claim.group_name].put(claim)
        if claim.aggregate:
            self.mixes[claim.aggregate].note(claim.instance_uuid, claim.allocations)

    def _strike(self, claim: Claim) -> None:
        if claim.group_name is not None:
            key = claim.project_id, claim.group_name
            self._groups[key].drop(claim.id)
            if not self._groups[key].claims:
                del self._groups[key]

    def _recount(self, old: Host | None, new: Host | None) -> None:
        """Keep the fleet's tallies and its list of pools, as one host takes another's place."""
        _recount(self._fact_keys, old.facts.keys() if old else (), new.facts.keys() if new else ())
        _recount(
            self._levels, old.topology.keys() if old else (), new.topology.keys() if new else ()
        )
        _recount(
            self._intricate,
            old.intricate_classes if old else (),
            new.intricate_classes if new else (),
        )
        if old and old.shares_with is not None:
            for aggregate in (None, *old.shares_with):
                del self._pools[aggregate][old.name]
                if not self._pools[aggregate]:
                    del self._pools[aggregate]
        if new and new.shares_with is not None:
            for aggregate in (None, *new.shares_with):
                self._pools[aggregate][new.name] = new

    def _metadata_of(self, record: HostRecord) -> Metadata:
        # One aggregate's ratio must not overcommit a pool that others share.
        is_pool = record.shares_with is not None
        return {} if is_pool else self.membership.metadata(self.membership.of(record.name))

    def _changed(self, host: Host, instances: Iterable[str]) -> None:
        """Note a change to a host, by which `instances` may have come or gone."""
        row = self._rows[host.name]
        for column in self._numbers.values():
            column.stale.add(row)
        located = self._hosts_of_instance
        for instance in instances:
            names = located.pop(instance, ())
            if host.name in names:
                names = tuple(name for name in names if name != host.name)
            if instance in host.instances:
                names += (host.name,)
            if names:
                located[instance] = names


def _recount(counts: Counter[str], before: Iterable[str], after: Iterable[str]) -> None:
    """`Counter.subtract` would keep every key that was ever reported."""
    if before != after:
        for key in after:
            counts[key] += 1
        for key in before:
            counts[key] -= 1
            if not counts[key]:
                del counts[key]
