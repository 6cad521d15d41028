"""How much of a host's GPU capacity the usual requests could not use. Amounts are thousandths.

The idea is fragmentation gradient descent (Weng et al., USENIX ATC 2023). Two things differ: what
is left over after filling a host with one size counts, and so do GPUs that are short of CPUs.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scheduler._engine.fleet.columns import Numbers
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.mix import Size
from scheduler._model.amounts import MEMORY_MB, ONE, VCPU, Amounts

# Callers choose the sizes, and each one adds to the work for every host.
_SIZES_WEIGHED = 200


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
        stocks = [stock for stock in host.stocks_in(device) if stock.free]
        cards = sorted(stock.free for stock in stocks if stock.inventory.step_size < 1)
        whole = sum(stock.free // ONE * ONE for stock in stocks if stock.inventory.step_size >= 1)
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


class Usual:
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
