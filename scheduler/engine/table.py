"""Every host of the fleet, as rows that filters and weighers read by the column."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from scheduler.engine.columns import Coded, Column, H, Mask, Numbers, Recent, Rows
from scheduler.engine.host import Host
from scheduler.engine.membership import Membership
from scheduler.model.amounts import Countable
from scheduler.model.claim import Claim
from scheduler.model.policy import Policy
from scheduler.model.records import HostRecord

_COLUMNS_KEPT = 128


class HostTable:
    def __init__(self, countable: Countable) -> None:
        self.countable = countable
        self.policy = Policy()
        self.membership = Membership(self.policy)
        self.hosts: list[Host] = []
        self._rows: dict[str, int] = {}
        self._by_name: Rows = np.empty(0, np.intp)
        self._numbers: Recent[Column] = Recent(_COLUMNS_KEPT)
        self._facts: Recent[Coded[Any]] = Recent(_COLUMNS_KEPT)
        self._fact_keys: Counter[str] = Counter()
        self._hosts_of_instance: dict[str, tuple[str, ...]] = {}

    def get(self, name: str) -> Host | None:
        return self.hosts[self._rows[name]] if name in self._rows else None

    def record(self, name: str) -> HostRecord:
        """A host's record, which is blank until something describes the host."""
        host = self.get(name)
        return host.record if host else HostRecord(name)

    def set_policy(self, policy: Policy) -> None:
        if policy.aggregates != self.policy.aggregates:
            self.membership = Membership(policy)
            self._facts.pop("aggregates", None)
        self._facts.pop("enabled", None)
        self.policy = policy

    def describe(self, record: HostRecord) -> None:
        """Add a host, or replace its description. Its claims stay."""
        old = self.get(record.name)
        host = Host(record, self.countable, old.claims.values() if old else ())
        row = self._rows.setdefault(record.name, len(self.hosts))
        self.hosts[row : row + 1] = [host]
        self._fact_keys.subtract(old.facts.keys() if old else ())
        self._fact_keys.update(host.facts.keys())
        for facts in self._facts.values():
            facts.column.stale.add(row)
        self._changed(host, host.instances.keys() ^ (old.instances.keys() if old else set()))

    def change_claims(self, put: Iterable[Claim] = (), drop: Iterable[Claim] = ()) -> None:
        changes: dict[str, tuple[list[Claim], list[Claim]]] = defaultdict(lambda: ([], []))
        for claim in put:
            changes[claim.host][0].append(claim)
        for claim in drop:
            changes[claim.host][1].append(claim)
        for name, (to_put, to_drop) in changes.items():
            host = self.hosts[self._rows[name]]
            host.change_claims(to_put, to_drop)
            self._changed(host, [claim.instance_uuid for claim in (*to_put, *to_drop)])

    def numbers(self, key: Hashable, read: Callable[[Host], float]) -> Numbers:
        """A number for each host, read again when the host or its claims change."""
        return self._numbers.fetch(key, lambda: Column(read, np.float64)).refresh(self.hosts)

    def facts(self, key: Hashable, read: Callable[[Host], H]) -> Coded[H]:
        """A value for each host that no claim can alter, read again when its description does."""
        if key in self._facts and self._facts[key].is_bloated:
            del self._facts[key]
        facts = self._facts.fetch(key, lambda: Coded(read))
        facts.refresh(self.hosts)
        return facts

    def free(self, resource_class: str) -> Numbers:
        return self.numbers(("free", resource_class), lambda host: host.free(resource_class))

    def up(self) -> Mask:
        return self.facts("up", lambda host: not host.record.down).where(True, bool)

    def enabled(self) -> Mask:
        enabled = self.facts("enabled", lambda host: host.name not in self.policy.disabled)
        return enabled.where(True, bool)

    def aggregates(self) -> Coded[frozenset[str]]:
        return self.facts("aggregates", lambda host: self.membership.of(host.name))

    def members(self, aggregate: str) -> Mask:
        return self.aggregates().where(("in", aggregate), lambda names: aggregate in names)

    def named(self, names: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.hosts), np.bool_)
        mask[[self._rows[name] for name in names if name in self._rows]] = True
        return mask

    def running(self, instances: Iterable[str]) -> Mask:
        """The hosts that list, or hold a claim for, any of these instances."""
        located = self._hosts_of_instance
        return self.named(name for instance in instances for name in located.get(instance, ()))

    def is_reported(self, capability: str) -> bool:
        return self._fact_keys[capability] > 0

    def rows(self, mask: Mask) -> Rows:
        """The rows in `mask` by host name, an order that all workers agree on."""
        if len(self._by_name) != len(self.hosts):
            self._by_name = np.array([self._rows[name] for name in sorted(self._rows)], np.intp)
        return self._by_name.compress(mask.take(self._by_name))

    def _changed(self, host: Host, instances: Iterable[str]) -> None:
        """Note a change to a host, by which `instances` may have come or gone."""
        for column in self._numbers.values():
            column.stale.add(self._rows[host.name])
        located = self._hosts_of_instance
        for instance in instances:
            elsewhere = [name for name in located.pop(instance, ()) if name != host.name]
            if names := (*elsewhere, host.name) if instance in host.instances else tuple(elsewhere):
                located[instance] = names
