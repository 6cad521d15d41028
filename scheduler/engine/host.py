"""A host as it stands: what describes it, and what is claimed on it."""

import copy
from collections.abc import Iterable
from typing import Any

from scheduler.engine.stock import Stock, charge, heirs, stocks_of
from scheduler.model.amounts import Amounts, Countable, units
from scheduler.model.claim import Claim
from scheduler.model.records import HostRecord


class Host:
    def __init__(self, record: HostRecord, countable: Countable, claims: dict[str, Claim]) -> None:
        self.name = record.name
        self.record = record
        self.claims = claims
        self.stocks = stocks_of(record, countable)
        self.topology: dict[str, str] = {}
        #: The capabilities that are not counts.
        self.facts: dict[str, Any] = {}
        self._listed: Iterable[str] = ()
        self._countable = countable
        for source in filter(None, (record.declared, record.report)):
            self.topology |= source.topology
            self.facts |= {k: v for k, v in source.capabilities.items() if k not in countable}
            self._listed = source.instances or ()
        self.instances: frozenset[str] = frozenset()
        self.recount()

    def recount(self) -> None:
        """Bring the stocks and `instances` in line with `claims`."""
        charge(self.stocks, self.claims.values())
        claimed = (claim.instance_uuid for claim in self.claims.values())
        self.instances = frozenset((*self._listed, *claimed))

    def stocks_in(self, resource_class: str) -> list[Stock]:
        return [stock for stock in self.stocks.values() if stock.resource_class == resource_class]

    def free(self, resource_class: str) -> int:
        return sum(stock.free for stock in self.stocks_in(resource_class))

    def free_amounts(self) -> Amounts:
        free: Amounts = {}
        for stock in self.stocks.values():
            free[stock.resource_class] = free.get(stock.resource_class, 0) + stock.free
        return free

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
            stock = self.stocks.get((path, resource_class))
            if stock and stock.fault:
                return f"{path} has failed: {stock.fault}"
            if not stock and not heirs(self.stocks, claim, resource_class):
                return f"{path} no longer reports {resource_class}"
        return None
