"""The live leases, and when each next needs attention."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection

from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._leases.alarms import ringing
from scheduler._leases.calendar import Calendar
from scheduler._leases.soundness import HANDOVER_S, trouble
from scheduler._model.claim import Claim
from scheduler._model.lease import Lease
from scheduler._model.policy import Policy
from scheduler._model.records import HostRecord


class Book:
    """Whatever changes the table goes through here, so that the calendar follows it."""

    def __init__(self, table: HostTable, notice: int) -> None:
        self.table = table
        self.notice = notice
        self.leases: dict[str, Lease] = {}
        #: The ids of those that are queued, of the others that are at risk, and of victims.
        self.queued: set[str] = set()
        self.at_risk: set[str] = set()
        self.cut_short: set[str] = set()
        #: The leases with a hold on a host that has gone wrong, or may no longer suit them.
        self.troubled: set[str] = set()
        #: Whether room may have come free since those that wait were last looked at.
        self.is_stirred = False
        #: The same for the queues, if the last look left them out.
        self.are_queues_stirred = False
        #: Whether a reservation has given up room, so that its victims might keep theirs.
        self.may_reprieve = True
        self._instances: dict[str, dict[str, Claim]] = defaultdict(dict)
        #: The capabilities that each lease depends on.
        self._watched: dict[str, set[str]] = {}
        self._alarms: list[tuple[int, str]] = []
        self._calendar: Calendar | None = None

    @property
    def calendar(self) -> Calendar:
        """Made on first use, so a site with no leases pays nothing for it."""
        self._calendar = self._calendar or Calendar(self.table)
        return self._calendar

    def instances(self, lease_id: str) -> list[Claim]:
        """The claims of those that were started in a lease, overstaying or not."""
        return list(self._instances.get(lease_id, {}).values())

    def overstayed(self) -> set[str]:
        """The finished leases that still have instances."""
        return self._instances.keys() - self.leases.keys()

    def set_policy(self, policy: Policy) -> None:
        table, before = self.table, self.table.policy
        membership, isolation = table.membership, table.isolation
        table.set_policy(policy)
        self.is_stirred = True
        for name in policy.disabled.keys() - before.disabled.keys():
            self._inspect(name)
        is_all = isolation != table.isolation
        if is_all or policy.aggregates != before.aggregates:
            for lease in self.leases.values():
                hosts = {hold.host for hold in lease.holds}
                if is_all or any(membership.terms(h) != table.membership.terms(h) for h in hosts):
                    self.troubled.add(lease.id)

    def describe(self, record: HostRecord) -> None:
        old = self.table.get(record.name)
        self.table.describe(record)
        self.is_stirred = True
        self._inspect(record.name)
        if old and old.holds:
            self._compare(old, self.table.hosts[self.table.row(old)])
        if self._calendar:
            self._calendar.redescribe(record.name)

    def remove(self, name: str) -> None:
        """Take out a host that has no instances."""
        holds = self.table.hosts[self.table.row_named(name)].holds.values()
        self.table.change_claims(drop=[hold for hold in holds if hold.host == name])
        self.table.remove(name)
        self._calendar = None

    def change_claims(self, put: Collection[Claim] = (), drop: Collection[Claim] = ()) -> None:
        self.table.change_claims(put, drop)
        self.is_stirred |= bool(drop)
        if self._calendar:
            self._calendar.change(put, drop)
            # Its view of what a host lists depends on which instances are leased.
            for claim in (c for c in (*put, *drop) if c.lease_id and not c.is_hold):
                self._calendar.redescribe(claim.host)
        for claim in put:
            if claim.lease_id and not claim.is_hold:
                self._instances[claim.lease_id][claim.id] = claim
            if claim.overstays_since is not None:
                for hold in self._holds_on(claim.places):
                    alarm = claim.overstays_since + HANDOVER_S, hold.lease_id or ""
                    heapq.heappush(self._alarms, alarm)
        for claim in drop:
            if claim.lease_id and not claim.is_hold:
                del self._instances[claim.lease_id][claim.id]
                if not self._instances[claim.lease_id]:
                    del self._instances[claim.lease_id]

    def put(self, lease: Lease) -> list[Claim]:
        """Return the holds that it had and has."""
        old, hosts = self.leases.pop(lease.id, None), self.table.get
        # While the log is replayed over a snapshot, a hold may name a host deleted since.
        gone = [
            c for c in (old.claims() if old else ()) if (h := hosts(c.host)) and c.id in h.holds
        ]
        holds = [claim for claim in lease.claims() if hosts(claim.host)]
        self.change_claims(holds, gone)
        self.may_reprieve |= bool(old and old.state == "reserved" and old.gives_up_room(lease))
        for ids in (self.queued, self.at_risk, self.cut_short):
            ids.discard(lease.id)
        self._watched.pop(lease.id, None)
        if lease.is_live:
            self._enter(lease, holds, known=self._alarms_of(old) if old else set())
        return [*gone, *holds]

    def due(self, now: float) -> set[str]:
        """The leases that may have something to do by now."""
        return ringing(self._alarms, now)

    def next_due(self, now: float) -> float:
        someone_waits = self.is_stirred and (self.queued or self.at_risk)
        is_hopeful = self.may_reprieve and self.cut_short
        if self.troubled or self.are_queues_stirred or someone_waits or is_hopeful:
            return now
        return self._alarms[0][0] if self._alarms else math.inf

    def settle(self, now: float, with_queues: bool) -> None:
        """All that was due by `now` has been seen to, as far as this process can."""
        self.is_stirred = self.may_reprieve = False
        self.are_queues_stirred = not with_queues
        self.troubled.clear()
        while self._alarms and (self._alarms[0][0] <= now or self._alarms[0][1] not in self.leases):
            heapq.heappop(self._alarms)

    def _enter(self, lease: Lease, holds: list[Claim], known: set[int]) -> None:
        self.leases[lease.id], self._watched[lease.id] = lease, _capabilities_of(lease)
        if lease.state == "queued":
            self.queued.add(lease.id)
        elif lease.at_risk:
            self.at_risk.add(lease.id)
        if lease.owed:
            self.cut_short.add(lease.id)
        self.is_stirred |= lease.id in self.queued or lease.id in self.at_risk
        is_short = lease.start is not None and len(holds) < len(lease.members)
        if is_short or any(trouble(self.table, hold) for hold in holds):
            self.troubled.add(lease.id)
        for moment in self._alarms_of(lease) - known:
            heapq.heappush(self._alarms, (moment, lease.id))

    def _alarms_of(self, lease: Lease) -> set[int]:
        if lease.state != "active":
            moments = [lease.start, lease.end, lease.not_before]
        else:
            notice = None if lease.is_noticed or lease.end is None else lease.end - self.notice
            moments = [notice, lease.end]
        return set(filter(None, moments))

    def _inspect(self, name: str) -> None:
        holds = self._holds_on([name])
        self.troubled.update(hold.lease_id or "" for hold in holds if trouble(self.table, hold))

    def _compare(self, old: Host, new: Host) -> None:
        """A look at a lease is dear, and some capabilities change with every report."""
        is_other = old.topology != new.topology or old.layout != new.layout
        changed = {key for key in old.facts | new.facts if old.facts.get(key) != new.facts.get(key)}
        for key in {hold.lease_id or "" for hold in new.holds.values()}:
            if is_other or not changed.isdisjoint(self._watched[key]):
                self.troubled.add(key)

    def _holds_on(self, names: list[str]) -> list[Claim]:
        return [hold for host in map(self.table.get, names) if host for hold in host.holds.values()]


def _capabilities_of(lease: Lease) -> set[str]:
    """Those that it plainly depends on. Any other is looked at when it is to start."""
    flavors = (one.get("flavor") or {} for one in (lease.request, *lease.request["instances"]))
    keys = {key for flavor in flavors for key in flavor.get("extra_specs", ())}
    keys.update(lease.private.wanted.capabilities if lease.private else ())
    named = {key.removeprefix("capabilities:").partition(":")[0] for key in keys}
    return named | {"supported_instances"}
