"""Drivers, which say in which order hosts are tried, and the ordering by score that most use.

Were ties settled by name, parallel workers would all want one host, and all but one would have to
choose again. A host's lot depends only on its name and the seed, so a decision can be replayed.
"""

import abc
import hashlib
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler._engine.fleet.columns import Numbers, Rows
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins import conditions
from scheduler._engine.plugins.base import Check, Plugin
from scheduler._model.amounts import Amounts
from scheduler._model.request import Instance

# Scanning for the best is cheaper than sorting, up to about this many times.
_SCANS = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)
_LAST = np.iinfo(np.uint64).max


class TieBreaker(NamedTuple):
    """Those of these rows. Most hosts tie with no leader, so they are drawn only on demand."""

    table: HostTable
    rows: Rows
    seed: str

    def of(self, positions: Rows | slice) -> NDArray[np.uint64]:
        tickets = self.table.numbers("tickets", lambda host: _digest(host.name))
        lots = tickets.take(self.rows[positions]).astype(np.uint64)
        lots = (lots ^ np.uint64(_digest(self.seed))) * _ODD
        # Multiplying mixes upwards only, so the high bits are folded down and it is done again.
        mixed: NDArray[np.uint64] = (lots ^ (lots >> np.uint64(32))) * _ODD
        return mixed

    def all(self) -> NDArray[np.uint64]:
        return self.of(slice(None))


def best_first(scores: Numbers, lots: TieBreaker) -> Iterator[int]:
    left, given, best = scores.copy(), 0, int(scores.argmax())
    while given < min(_SCANS, len(scores)):
        left[best] = -np.inf
        if left[runner_up := int(left.argmax())] < scores[best]:
            yield best
            given, best = given + 1, runner_up
            continue
        tied = (scores == scores[best]).nonzero()[0]
        drawn = lots.of(tied)
        for _ in range(min(len(tied), _SCANS - given)):
            yield int(tied[luckiest := drawn.argmin()])
            given, drawn[luckiest] = given + 1, _LAST
        left[tied] = -np.inf
        best = int(left.argmax())
    if given < len(scores):
        yield from np.lexsort((lots.all(), -scores))[given:].tolist()


def _digest(text: str) -> int:
    """48 bits, which a float64 column holds exactly."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())


class ColumnDriver(Plugin, abc.ABC):
    """Unless it says otherwise, an instance takes its flavor's amounts from a shared host."""

    takes_whole_hosts: ClassVar[bool] = False

    @abc.abstractmethod
    def turns(
        self, table: HostTable, rows: Rows, scores: Numbers, lots: TieBreaker, instance: Instance
    ) -> Iterable[int]:
        """Positions in `rows`, in the order in which to try them."""

    def room(self, table: HostTable, demand: Amounts) -> Iterable[Check]:
        return conditions.room(table, demand)
