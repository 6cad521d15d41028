"""Tries requests on a private copy of the fleet, so that no call waits and nothing is claimed."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from scheduler._engine.choosing.placement import Placement
from scheduler._engine.choosing.placing import plan
from scheduler._engine.fleet.table import HostTable
from scheduler._leases.book import Book
from scheduler._leases.inside import enclosed
from scheduler._model.claim import Claim
from scheduler._model.lease import Lease
from scheduler._model.policy import Policy
from scheduler._model.records import HostRecord
from scheduler._model.request import Request, new_id
from scheduler._model.settings import Settings
from scheduler._service.placing.moving import leaving
from scheduler._service.placing.orders import Order
from scheduler._service.registry import Call
from scheduler._service.replica import Replica
from scheduler._service.stacks.building import Stacks
from scheduler.errors import NoValidHost, Unavailable


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Immutable values only, so it is quick to take and safe to use unlocked."""

    settings: Settings
    policy: Policy
    records: list[HostRecord]
    claims: list[Claim]
    leases: list[Lease]

    @classmethod
    def of(cls, replica: Replica) -> Self:
        records = [host.record for host in replica.table.hosts]
        claims, leases = list(replica.claims.values()), list(replica.book.leases.values())
        return cls(replica.settings, replica.policy, records, claims, leases)


class Rehearsal:
    def __init__(self, snapshot: Snapshot) -> None:
        settings = snapshot.settings
        self._stacks = Stacks(settings.plugin_modules)
        self.table = HostTable(settings.countable_capabilities, settings.topology_levels)
        self.table.set_policy(snapshot.policy)
        for record in snapshot.records:
            self.table.describe(record)
        self._book = Book(self.table, settings.lease_notice)
        self._book.change_claims(put=snapshot.claims)
        for lease in snapshot.leases:
            self._book.put(lease)

    def place(
        self, request: Request, draw: str, source: Claim | None = None
    ) -> tuple[str, list[Placement]]:
        """The aggregate and the hosts that a request, or a move from `source`, would get."""
        order, causes = Order.of(self.table, request), {}
        for aggregate in order.route.aggregates:
            with order.search(self._book, self._stacks, aggregate, draw) as (search, instances):
                if source:
                    instances = [leaving(instance, source) for instance in instances]
                planned = plan(search, instances, 0, [source] if source else [])
            if not planned.refusal:
                return aggregate, planned.placements
            causes[aggregate] = planned.refusal.text
        raise NoValidHost(order.route.refusal(causes))

    def keep(self, placements: Iterable[Placement]) -> list[Claim]:
        """Let later requests find this room taken, until the claims are dropped."""
        trials = (enclosed(self._book, one.trial(), one.instance) for one in placements)
        claims = [replace(trial, id=new_id(), state="active") for trial in trials]
        self._book.change_claims(put=claims)
        return claims


def handed_over(call: Call, policy: Policy, method: str, **arguments: Any) -> Any:
    """The call's answer from another worker, if that one has plugins which this one lacks."""
    if call.context.forwarded:
        return None
    stacks = Stacks(call.core.replica.settings.plugin_modules)
    for aggregate in sorted(policy.governing):
        try:
            if not call.core.serves(aggregate):
                stacks.serving(policy, aggregate)
        except Unavailable:
            with contextlib.suppress(Unavailable):
                return call.forward(aggregate, method, **arguments)
    return None
