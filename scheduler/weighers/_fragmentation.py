"""Weighers that choose the host, and the card, that strand the fewest devices.

Capacity is stranded if the usual requests could not use it. Amounts are thousandths.

The idea is fragmentation gradient descent (Weng et al., USENIX ATC 2023). Two things differ: what
is left over after filling a host with one size counts, and so do GPUs that are short of CPUs.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scheduler._engine.fleet.claim_counts import Size
from scheduler._engine.fleet.columns import LruCache, Numbers, Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins.base import ColumnWeigher, of_range
from scheduler._model.amounts import MEMORY_MB, ONE, PGPU, VCPU, Amounts, ClassName
from scheduler._model.request import Instance

# Callers choose the sizes, and each one adds to the work for every host.
_SIZES_WEIGHED = 200

_AGGREGATES_KEPT = 16
_DEMANDS_KEPT = 256
# Harm is rounded to this many decimals of a thousandth, and the fuller host wins a tie.
_DECIMALS = 3
_PER_FREE_THOUSANDTH = 1e-8


class Room(NamedTuple):
    """What is free on a host."""

    cpus: int
    memory: int
    #: On the devices that give out no shares.
    whole: int
    #: On each of the others, the least first.
    cards: tuple[int, ...]

    @classmethod
    def of(cls, host: Host, device: str) -> "Room":
        usages = [usage for usage in host.usages_in(device) if usage.free]
        cards = sorted(usage.free for usage in usages if usage.inventory.step_size < 1)
        whole = sum(usage.free // ONE * ONE for usage in usages if usage.inventory.step_size >= 1)
        return cls(host.free(VCPU), host.free(MEMORY_MB), whole, tuple(cards))

    @property
    def devices(self) -> int:
        return self.whole + sum(self.cards)

    def after(self, demand: Amounts, device: str) -> Iterator[tuple[int | None, "Room"]]:
        """What could be left, each with what was free on the card that gives the share, if any."""
        wanted, cards = demand.get(device, 0), list(self.cards)
        cpus, memory = self.cpus - demand.get(VCPU, 0), self.memory - demand.get(MEMORY_MB, 0)
        if 0 < wanted < ONE:
            for free in sorted({free for free in cards if free >= wanted}):
                at = cards.index(free)
                left = sorted([*cards[:at], free - wanted, *cards[at + 1 :]])
                yield free, Room(cpus, memory, self.whole, tuple(left))
            return
        whole, wanted = max(0, self.whole - wanted), max(0, wanted - self.whole)
        for at, free in enumerate(cards):
            taken = min(wanted, free // ONE * ONE)
            cards[at], wanted = free - taken, wanted - taken
        if not wanted:
            yield None, Room(cpus, memory, whole, tuple(cards))


class _RequestMix:
    """The requests for a device, among those that an aggregate has been seeing."""

    def __init__(self, sizes: Counter[Size], device: str) -> None:
        asked = [(dict(size), count) for size, count in sizes.most_common()]
        rows = [
            (size.get(VCPU, 0), size.get(MEMORY_MB, 0), size[device], count)
            for size, count in asked
            if size.get(device)
        ]
        columns = np.array(rows[:_SIZES_WEIGHED], np.float64).reshape(-1, 4).T
        self._cpus, self._memory, self._devices, counts = columns
        self._odds = counts / counts.sum() if rows else counts
        self._amounts, self._amount_of_size = np.unique(self._devices, return_inverse=True)

    def stranded(self, rooms: Sequence[Room]) -> Numbers:
        """For each room: what a usual request would leave unusable, plus what is starved."""
        if not len(self._odds):
            return np.zeros(len(rooms))
        cpus, memory, whole = np.array([room[:3] for room in rooms], np.float64).T
        widest = max(len(room.cards) for room in rooms)
        cards = np.array([r.cards + (0,) * (widest - len(r.cards)) for r in rooms], np.float64)
        free = whole + cards.sum(axis=1)

        shares = np.floor(cards[:, :, None] / self._amounts).sum(axis=1)
        wholes = (whole + np.floor(cards / ONE).sum(axis=1) * ONE)[:, None] // self._amounts
        filled = np.where(self._amounts < ONE, shares, wholes) * self._amounts
        can_start = (cpus[:, None] >= self._cpus) & (memory[:, None] >= self._memory)
        usable = (filled[:, self._amount_of_size] * can_start * self._odds).sum(axis=1)

        fed = free
        for has, needs in ((cpus, self._cpus), (memory, self._memory)):
            if usual := (needs * self._odds).sum():
                fed = np.minimum(fed, has * (self._devices * self._odds).sum() / usual)
        stranded: Numbers = (free - usable) + (free - fed)
        return stranded


class DeviceWeigher(ColumnWeigher):
    """Keeps instances without devices off hosts with some, whose CPUs those devices need."""

    # So that it outweighs all the usual weighers together.
    default_multiplier = -1000.0

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        return of_range(table.idle_devices(instance.demand).take(rows))


class _Best(NamedTuple):
    #: NaN if the host's cards cannot give the amount.
    harm: float
    #: What is free on the card that had best give a share.
    card: int | None = None


class FragmentationWeigher(ColumnWeigher):
    def __init__(self, resource_class: ClassName = PGPU) -> None:
        self._device = resource_class
        self._outlooks: LruCache[_Outlook] = LruCache(_AGGREGATES_KEPT)

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        prints, firsts, of_row = np.unique(self._prints(table).take(rows), True, True)
        hosts = [table.hosts[row] for row in rows[firsts].tolist()]
        best = self._outlook(table, instance).best(prints.tolist(), hosts, instance.demand)
        weights = -np.array([one.harm for one in best])
        if (known := ~np.isnan(weights)).any():
            weights[known] = of_range(weights[known])
        return weights.take(of_row)

    def favours(self, table: HostTable, host: Host, instance: Instance) -> list[str]:
        own = float(self._prints(table)[table.row(host)])
        (best,) = self._outlook(table, instance).best([own], [host], instance.demand)
        return [usage.path for usage in host.usages_in(self._device) if usage.free == best.card]

    def _prints(self, table: HostTable) -> Numbers:
        """Equal for hosts with the same room, which are judged once. 52 bits fit a column."""
        device = self._device
        return table.numbers(("room", device), lambda host: hash(Room.of(host, device)) % 2**52)

    def _outlook(self, table: HostTable, instance: Instance) -> "_Outlook":
        aggregate = instance.governed_by
        sizes, known = table.mixes[aggregate].sizes(), self._outlooks.get(aggregate)
        if known and (known.sizes is not sizes or len(known.rooms) > 2 * len(table.hosts) + 1000):
            del self._outlooks[aggregate]
        return self._outlooks.fetch(aggregate, lambda: _Outlook(sizes, self._device))


class _Outlook:
    """Under one mix, the harm that each demand would do to each room that has been met."""

    def __init__(self, sizes: Counter[Size], device: str) -> None:
        self.sizes = sizes
        self.rooms: dict[float, Room] = {}
        self._device = device
        self._mix = _RequestMix(sizes, device)
        self._known: LruCache[dict[float, _Best]] = LruCache(_DEMANDS_KEPT)

    def best(self, prints: list[float], hosts: Sequence[Host], demand: Amounts) -> list[_Best]:
        known = self._known.fetch(tuple(demand.items()), dict)
        new = {key: host for key, host in zip(prints, hosts, strict=True) if key not in known}
        for key in new.keys() - self.rooms.keys():
            self.rooms[key] = Room.of(new[key], self._device)
        if new:
            verdicts = self._judge([self.rooms[key] for key in new], demand)
            known.update(zip(new, verdicts, strict=True))
        return [known[key] for key in prints]

    def _judge(self, rooms: list[Room], demand: Amounts) -> list[_Best]:
        options = [list(room.after(demand, self._device)) for room in rooms]
        left = [after for some in options for _, after in some]
        stranded = self._mix.stranded(rooms + left).tolist()
        afterwards = iter(stranded[len(rooms) :])
        verdicts = []
        for room, before, some in zip(rooms, stranded, options, strict=False):
            fullness = room.devices * _PER_FREE_THOUSANDTH
            each = [
                _Best(round(next(afterwards) - before, _DECIMALS) + fullness, card)
                for card, _ in some
            ]
            verdicts.append(min(each, default=_Best(math.nan)))
        return verdicts
