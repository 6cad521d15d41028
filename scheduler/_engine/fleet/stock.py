"""One resource class on one provider, and how claims are charged to it."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from scheduler._engine.fleet.larger import Larger
from scheduler._model.amounts import ONE, Amounts, Countable, thousandths
from scheduler._model.claim import Claim
from scheduler._model.records import HostRecord
from scheduler._model.report import Inventory, Report

#: A provider's path and a resource class.
Place = tuple[str, str]


_NO_LIMIT = 2**63
_INVENTORIES_KEPT = 4096
_TERMS = itemgetter("total", "reserved", "allocation_ratio", "min_unit", "max_unit", "step_size")


class Offer(NamedTuple):
    """What a stock can give now, and in what pieces."""

    free: int
    least: int = 0
    step: int = ONE
    #: To one instance.
    most: int = _NO_LIMIT

    @property
    def room(self) -> int:
        return min(self.free, self.most)

    @property
    def has_rules(self) -> bool:
        """Whether it refuses any whole number that it has."""
        return self.least > ONE or self.step > ONE or self.most < _NO_LIMIT

    def cuts(self, amount: int) -> bool:
        """Whether it gives pieces of this size."""
        step = self.step if amount < ONE else max(self.step, ONE)
        return amount >= self.least and not amount % step

    def whole_pieces(self, room: int) -> range:
        step = max(self.step, ONE)
        return range(max(math.ceil(self.least / step), 1) * step, room + 1, step)

    def uncut(self) -> "Offer":
        return self._replace(least=0, step=1)


class Stock:
    """Amounts are thousandths."""

    __slots__ = (
        "_inventory",
        "_untouched",
        "appeared",
        "capacity",
        "claimed",
        "fault",
        "foreign",
        "path",
        "reported",
        "resource_class",
    )

    def __init__(
        self,
        path: str,
        resource_class: str,
        inventory: Inventory,
        fault: str,
        reported: int = 0,
        foreign: int = 0,
        appeared: int = 0,
    ) -> None:
        self.path = path
        self.resource_class = resource_class
        self.inventory = inventory
        self.fault = fault
        #: All use that the node saw, ours included.
        self.reported = reported
        self.foreign = foreign
        self.appeared = appeared
        self.claimed = 0

    def __copy__(self) -> "Stock":
        other = object.__new__(Stock)
        for name in self.__slots__:
            setattr(other, name, getattr(self, name))
        return other

    @property
    def inventory(self) -> Inventory:
        return self._inventory

    @inventory.setter
    def inventory(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._untouched = _full_offer(*_TERMS(inventory.__dict__))
        self.capacity = self._untouched.free

    @property
    def physical(self) -> int:
        """What there is to give, without overcommit."""
        return (self.inventory.total - self.inventory.reserved) * ONE

    @property
    def used(self) -> int:
        return self.claimed + self.foreign

    @property
    def free(self) -> int:
        free = self.capacity - self.claimed - self.foreign
        return 0 if free < 0 or self.fault else free

    @property
    def usable(self) -> int:
        """What a claim on the whole host gets. Metal cannot be overcommitted."""
        return 0 if self.fault else min(self.physical, self.capacity)

    @property
    def offer(self) -> Offer:
        free, full = self.free, self._untouched
        return full if free == self.capacity else Offer(free, full.least, full.step, full.most)


@functools.lru_cache(_INVENTORIES_KEPT)
def _full_offer(
    total: int, reserved: int, ratio: float, least: float | None, most: float | None, step: float
) -> Offer:
    capacity = math.floor((total - reserved) * ratio) * ONE
    limit = thousandths(most or 0) or _NO_LIMIT
    return Offer(capacity, thousandths(least or 0), thousandths(step), limit)


def stocks_of(record: HostRecord, countable: Countable) -> dict[Place, Stock]:
    """A host's stocks, with nothing claimed."""
    source = record.source
    if source is None:
        return {}
    stocks = {}
    for path, provider, fault in source.walk():
        used = provider.used
        for name, inventory in provider.inventory.items():
            reported = thousandths(used[name]) if name in used else 0
            stocks[path, name] = Stock(path, name, inventory, fault, reported)
    for name, count in counts_of(source, countable).items():
        total = max(count, record.counted.get(name, 0))
        inventory = _counted(total // ONE)
        stocks[source.name, name] = Stock(source.name, name, inventory, source.fault, total - count)

    if record.report or record.mirror:
        for stock, amount in _by_stock(stocks, record.foreign):
            stock.foreign = amount
    else:
        for stock in stocks.values():
            stock.foreign = stock.reported
    for stock, revision in _by_stock(stocks, record.appeared):
        stock.appeared = revision
    return stocks


def counts_of(source: Report, countable: Countable) -> Amounts:
    try:
        return source.counts(countable)
    except ValueError:
        return {}  # stored before that key was made countable, and not a count


@functools.lru_cache(_INVENTORIES_KEPT)
def _counted(total: int) -> Inventory:
    return Inventory.model_construct(total=total)


def _by_stock(
    stocks: dict[Place, Stock], figures: dict[str, dict[str, int]]
) -> Iterator[tuple[Stock, int]]:
    for path, by_class in figures.items():
        for resource_class, figure in by_class.items():
            if stock := stocks.get((path, resource_class)):
                yield stock, figure


def charge(stocks: dict[Place, Stock], claims: Collection[Claim]) -> None:
    """Set each stock's `claimed` to the most that `claims` hold of it at any one moment."""
    spans: dict[Place, list[tuple[Claim, int]]] = defaultdict(list)
    for place, claim, amount in _parts(claims):
        spans[place].append((claim, amount))
    for place, stock in stocks.items():
        stock.claimed = peak(spans[place]) if place in spans else 0
    for place, held in spans.items():
        if place not in stocks:
            for claim, amount in held:
                _spread(amount, heirs(stocks, claim, place))
                for stock in _recut(stocks, claim, place):
                    stock.claimed = max(stock.claimed, stock.capacity)
        elif (excess := peak(held) - stocks[place].capacity) > 0:
            # It has shrunk, as when a socket becomes two NUMA nodes.
            oldest = min(claim.revision for claim, _ in held)
            _spread(excess, [s for s in _newer(stocks, oldest) if s.resource_class == place[1]])
    if any(claim.whole for claim in claims):
        for stock in stocks.values():
            stock.claimed = max(stock.claimed, stock.capacity)


def heirs(stocks: dict[Place, Stock], claim: Claim, place: Place) -> list[Stock]:
    """Where a claim may really be once its path has vanished: under a path that is new to it."""
    new = [stock for stock in _newer(stocks, claim.revision) if stock.resource_class == place[1]]
    # A device that has moved to another parent is still the same one.
    name = place[0].rpartition("/")[2]
    namesakes = [stock for stock in new if stock.path.endswith(f"/{name}")]
    return namesakes if len(namesakes) == 1 else new


def _recut(stocks: dict[Place, Stock], claim: Claim, place: Place) -> list[Stock]:
    """What a device offers anew after it has been cut up differently, as by MIG, under a claim."""
    path, resource_class = place
    new = _newer(stocks, claim.revision)
    for device in (path, path.rpartition("/")[0]):
        if below := [stock for stock in new if f"{stock.path}/".startswith(f"{device}/")]:
            # A host, or a NUMA node with its CPUs, has only gained something.
            is_device = "/" in device and all(s in new for s in stocks.values() if s.path == device)
            has_heir = any(stock.resource_class == resource_class for stock in below)
            return below if is_device and not has_heir else []
    return []


def _newer(stocks: dict[Place, Stock], revision: int) -> list[Stock]:
    return [stock for stock in stocks.values() if stock.appeared > revision]


def _parts(claims: Iterable[Claim]) -> Iterator[tuple[Place, Claim, int]]:
    """What each claim adds to those before it.

    An instance that is resized in place holds the larger of its two amounts, not their sum. A
    lease holds the larger of what it has booked and what its instances have drawn.
    """
    held: dict[tuple[object, ...], int] = {}
    leased: Larger[tuple[str, Place]] = Larger()
    for claim in claims:
        lease = claim.within
        for path, resource_class, amount in claim.parts():
            key = lease, claim.is_hold, claim.instance_uuid, path, resource_class
            if (more := amount - held.get(key, 0)) > 0:
                held[key], place = amount, (path, resource_class)
                yield place, claim, leased.add((lease, place), claim, more) if lease else more


def peak(spans: Collection[tuple[Claim, int]]) -> int:
    """The most that these amounts come to at any one moment."""
    if len(spans) == 1 or not any(claim.state == "reserved" for claim, _ in spans):
        return sum(amount for _, amount in spans)
    # Ends sort before starts of the same moment, so claims that only touch do not overlap.
    steps = [step for c, amount in spans for step in ((c.since, amount), (c.until, -amount))]
    return max(itertools.accumulate(amount for _, amount in sorted(steps)))


def _spread(amount: int, stocks: list[Stock]) -> None:
    """Charge first where the node sees use that nothing explains, then wherever there is room."""
    for only_unexplained in (True, False):
        for stock in stocks:
            room = stock.reported - stock.used if only_unexplained else stock.free
            taken = min(amount, max(0, room))
            stock.claimed += taken
            amount -= taken
