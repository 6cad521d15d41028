"""Every host of the fleet, as rows that filters and weighers read by the column."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

from scheduler._engine.fleet.columns import Coded, Mask, Numbers
from scheduler._engine.fleet.grid import Grid
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.membership import Membership
from scheduler._engine.fleet.metadata import Metadata, ratios, smallest
from scheduler._engine.fleet.mix import Mix
from scheduler._engine.fleet.roster import Roster
from scheduler._engine.fleet.tallies import Tallies
from scheduler._model.amounts import Countable
from scheduler._model.claim import Claim
from scheduler._model.devices import is_accelerator, is_device
from scheduler._model.policy import Policy
from scheduler._model.records import HostRecord
from scheduler._model.request import Instance

_NEW_HOST = "new, and not enabled yet"


class HostTable(Grid):
    def __init__(self, countable: Countable, hierarchy: Sequence[str]) -> None:
        super().__init__()
        self.countable = countable
        #: The topology levels that lie one inside another, from the top down.
        self.hierarchy = tuple(hierarchy)
        self.mixes: dict[str, Mix] = defaultdict(Mix)
        #: The hosts and pools whose last reports may be out of date. They give nothing until heard.
        self.unheard: set[str] = set()
        self.policy = Policy()
        self.membership = Membership(self.policy)
        self.isolation = self.policy.isolation()
        #: The aggregates that give each instance a whole host.
        self.bare_metal: set[str] = set()
        self._hosts_of_instance: dict[str, tuple[str, ...]] = {}
        #: By project and name.
        self._groups: dict[tuple[str | None, str], Roster] = defaultdict(Roster)
        self._tallies = Tallies()
        self._pools = self._tallies.pools

    def set_policy(self, policy: Policy) -> None:
        before, self.policy = self.policy, policy
        self._facts.pop("enabled", None)
        self.isolation = policy.isolation()
        self.bare_metal = set(filter(policy.gives_whole_hosts, policy.governing))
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
        self._put_row(host)
        self._tallies.replace(old, host)
        self._changed(host, host.instances.keys() ^ (old.instances.keys() if old else set()))

    def remove(self, name: str) -> None:
        """Take out a host that has no claims."""
        host = self.hosts[self._rows[name]]
        listed, host.instances = host.instances, {}
        self._changed(host, listed)
        self._tallies.replace(host, None)
        self._drop_row(host)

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

    def free(self, resource_class: str) -> Numbers:
        return self.numbers(("free", resource_class), lambda host: host.free(resource_class))

    def up(self) -> Mask:
        return self.facts("up", lambda host: not host.record.is_down).where(True, bool)

    def enabled(self) -> Mask:
        return self.facts("enabled", lambda host: not self.why_disabled(host)).where(True, bool)

    def public(self) -> Mask:
        return self.facts("public", lambda host: not host.is_private).where(True, bool)

    def mirrored(self) -> Mask:
        return self.facts("mirrored", lambda host: bool(host.record.mirror)).where(True, bool)

    def why_disabled(self, host: Host) -> str | None:
        unadmitted = _NEW_HOST if host.record.awaits_enabling else None
        by_its_owner = host.record.mirror and host.record.mirror.disabled
        return self.policy.disabled.get(host.name, by_its_owner or unadmitted)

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

    def idle_devices(self, demand: Iterable[str]) -> Numbers:
        """How many classes of device each host has that this demand would leave unused.

        None counts against an instance with an accelerator, which is what such hosts are for.
        """
        asked = frozenset(filter(is_device, demand))
        is_welcome = any(map(is_accelerator, asked))
        kinds = self.facts("devices", lambda h: frozenset(c for _, c in h.stocks if is_device(c)))
        return kinds.map(asked, lambda own: 0 if is_welcome else len(own - asked))

    def with_trait(self, trait: str) -> Mask:
        """The hosts that have it on any provider."""
        return self.facts("traits", Host.traits).where(trait, lambda traits: trait in traits)

    def located(self, level: str, name: str) -> Mask:
        names = self.facts(("topology", level), lambda host: host.topology.get(level))
        return names.where(name, lambda own: own == name)

    def hosts_seen_by(self, asker: Instance, others: Iterable[str]) -> list[str]:
        """The hosts of those instances that a request may know of. The rest are as if not there."""
        return [name for uuid in others for name in self.hosts_of(uuid) if self._sees(asker, uuid)]

    def hosts_of(self, instance: str) -> tuple[str, ...]:
        names, pools = self._hosts_of_instance.get(instance, ()), self._pools[None]
        names = tuple(name for name in names if name not in pools) if pools else names
        return self._believed(instance, names) if names[1:] else names

    def roster(self, project_id: str | None, group: str) -> Roster:
        return self._groups.get((project_id, group)) or Roster()

    @property
    def levels(self) -> Collection[str]:
        """The topology levels that any host has."""
        return self._tallies.levels.keys()

    def is_reported(self, capability: str) -> bool:
        return self._tallies.fact_keys[capability] > 0

    def is_simple(self, resource_class: str) -> bool:
        """Whether any whole amount that a host has free is on one provider, which will give it."""
        return not self._pools[None] and resource_class not in self._tallies.intricate_classes

    def _sees(self, asker: Instance, instance: str) -> bool:
        if asker.sees == "all":
            return True
        # A gateway adopts what it finds on a mirrored host, and is not told whose that is.
        owners = {
            claim.project_id
            for host in filter(None, map(self.get, self.hosts_of(instance)))
            for claim in host.binding()
            if claim.instance_uuid == instance and (claim.project_id or not host.record.mirror)
        }
        return asker.project_id in owners if owners else asker.sees == "unowned"

    def _believed(self, instance: str, names: tuple[str, ...]) -> tuple[str, ...]:
        """A host that only lists it has a leftover, unless the claim's own host denies it."""
        hosts = [self.hosts[self._rows[name]] for name in names]
        if not any(host.vouches_for(instance) for host in hosts):
            return names
        return tuple(h.name for h in hosts if any(c.instance_uuid == instance for c in h.binding()))

    def _places_of(self, claim: Claim) -> list[str]:
        # While the log is replayed over a snapshot, a claim may name a pool deleted since.
        return [name for name in claim.places if name in self._rows]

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
