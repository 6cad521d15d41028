"""A host as it stands: what describes it, and what is claimed on it."""

import copy
from collections.abc import Iterable
from typing import Any

from scheduler.engine.metadata import Metadata, ratios
from scheduler.engine.stock import Stock, charge, heirs, stocks_of
from scheduler.model.amounts import Amounts, Countable, units
from scheduler.model.claim import Claim
from scheduler.model.records import HostRecord


class Host:
    def __init__(
        self, record: HostRecord, countable: Countable, metadata: Metadata, claims: Iterable[Claim]
    ) -> None:
        self.name = record.name
        self.record = record
        self.metadata = metadata
        self.stocks = stocks_of(record, countable)
        for resource_class, ratio in ratios(metadata).items() if metadata else ():
            for stock in self.stocks_in(resource_class):
                stock.inventory = stock.inventory.model_copy(update={"allocation_ratio": ratio})
        self.topology: dict[str, str] = {}
        #: The capabilities that are not counts.
        self.facts: dict[str, Any] = {}
        listed: Iterable[str] = ()
        for source in filter(None, (record.declared, record.report)):
            self.topology |= source.topology
            self.facts |= {k: v for k, v in source.capabilities.items() if k not in countable}
            listed = source.instances or ()
        #: Those that it lists or has claims for, each with its number of such reasons.
        self.instances = dict.fromkeys(listed, 1)
        self.claims: dict[str, Claim] = {}
        self._countable = countable
        #: How many claims there are whose amounts do not simply add up.
        self._irregular = 0
        self.change_claims(put=claims)

    def change_claims(self, put: Iterable[Claim] = (), drop: Iterable[Claim] = ()) -> None:
        was_irregular = self._irregular
        for claim in drop:
            self._count(self.claims.pop(claim.id), -1)
        for claim in put:
            if claim.id in self.claims:
                self._count(self.claims[claim.id], -1)
            self.claims[claim.id] = claim
            self._count(claim, +1)
        if was_irregular or self._irregular:
            charge(self.stocks, self.claims.values())

    def _count(self, claim: Claim, sign: int) -> None:
        if reasons := self.instances.pop(claim.instance_uuid, 0) + sign:
            self.instances[claim.instance_uuid] = reasons
        if claim.ends_at is not None or claim.whole or claim.is_moving or self.vanished(claim):
            self._irregular += sign
        else:
            for path, resource_class, amount in claim.parts():
                self.stocks[path, resource_class].claimed += sign * amount

    def stocks_in(self, resource_class: str) -> list[Stock]:
        return [stock for stock in self.stocks.values() if stock.resource_class == resource_class]

    def free(self, resource_class: str) -> int:
        return sum(stock.free for stock in self.stocks_in(resource_class))

    def free_amounts(self) -> Amounts:
        free: Amounts = {}
        for stock in self.stocks.values():
            free[stock.resource_class] = free.get(stock.resource_class, 0) + stock.free
        return free

    def traits(self) -> frozenset[str]:
        """Those of any of its providers."""
        source = self.record.source
        return (
            frozenset(t for _, p, _ in source.walk() for t in p.traits) if source else frozenset()
        )

    def capabilities(self) -> dict[str, Any]:
        """A copy of the facts, with each countable capability at its current free count."""
        free = self.free_amounts()
        counts = {key: units(free[name]) for key, name in self._countable.items() if name in free}
        return copy.deepcopy(self.facts) | counts

    def vanished(self, claim: Claim) -> list[str]:
        """The paths of a claim that the host no longer reports."""
        return sorted({path for path, name, _ in claim.parts() if (path, name) not in self.stocks})

    def failure(self, claim: Claim) -> str | None:
        """Why a claim's instance could not start on the devices that it was given."""
        for path, resource_class, _ in claim.parts():
            own = self.stocks.get((path, resource_class))
            stocks = [own] if own else heirs(self.stocks, claim, resource_class)
            if not stocks:
                return f"{path} no longer reports {resource_class}"
            if all(stock.fault for stock in stocks):
                return f"{stocks[0].path} has failed: {stocks[0].fault}"
        return None
