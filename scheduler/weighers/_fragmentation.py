"""Weighers that choose the host, and the card, that strand the fewest devices."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scheduler._engine.fleet.columns import Numbers, Recent, Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.mix import Size
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.plugins import ColumnWeigher, of_range
from scheduler._model.amounts import PGPU, Amounts, ClassName
from scheduler._model.request import Instance
from scheduler.weighers._stranding import Room, Usual

_AGGREGATES_KEPT = 16
_DEMANDS_KEPT = 256
# Harm is rounded to this many decimals of a thousandth, and the fuller host wins a tie.
_DECIMALS = 3
_PER_FREE_THOUSANDTH = 1e-8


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
        self._outlooks: Recent[_Outlook] = Recent(_AGGREGATES_KEPT)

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
        return [stock.path for stock in host.stocks_in(self._device) if stock.free == best.card]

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
        self._usual = Usual(sizes, device)
        self._known: Recent[dict[float, _Best]] = Recent(_DEMANDS_KEPT)

    def best(self, prints: list[float], hosts: Sequence[Host], demand: Amounts) -> list[_Best]:
        known = self._known.fetch(tuple(demand.items()), dict)
        new = {key: host for key, host in zip(prints, hosts, strict=True) if key not in known}
        for key in new.keys() - self.rooms.keys():
            self.rooms[key] = Room.of(new[key], self._device)
        if new:
            known.update(
                zip(new, self._judge([self.rooms[key] for key in new], demand), strict=True)
            )
        return [known[key] for key in prints]

    def _judge(self, rooms: list[Room], demand: Amounts) -> list[_Best]:
        options = [list(room.after(demand, self._device)) for room in rooms]
        left = [after for some in options for _, after in some]
        stranded = self._usual.stranded(rooms + left).tolist()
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
