"""Judges the trees of many hosts at once.

More room never stops a fit. So of hosts with one layout, a search is put to their *envelope*,
which has in each inventory the most that any of them has. If that does not fit, none of them does.
If it does, so does every host that has what that way takes. The others are sorted by the first
stock in which they lack it, which gives smaller envelopes that this way no longer fits.
"""

from array import array
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler._engine.fitting.bounds import Misfit
from scheduler._engine.fitting.fitter import UNDECIDED, Fitter
from scheduler._engine.fitting.forest import layout_of
from scheduler._engine.fleet.columns import Mask, Numbers, Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.layout import Layout
from scheduler._model.needs import Needs

#: Fewer hosts than this are quicker to try one by one.
FEWEST = 12
# Searches that it may make before any has spared one. So at worst it doubles the work.
_CREDIT = 8


class Refused(NamedTuple):
    """The misfit is the first host's or their envelope's, so none of them comes any closer."""

    misfit: Misfit
    rows: Rows


class _Batch(NamedTuple):
    """Hosts with one layout and the same pools."""

    rows: Rows
    #: A line for each inventory, with a column for each host.
    free: NDArray[np.int64]

    def part(self, which: Mask) -> "_Batch":
        at = which.nonzero()[0]
        return _Batch(self.rows.take(at), self.free.take(at, axis=1))


class Sieve:
    """Valid until the table changes."""

    def __init__(self, fitter: Fitter, needs: Needs, rows: Mask) -> None:
        self._fitter, self._table, self._needs = fitter, fitter.table, needs
        #: The hosts that have no verdict yet.
        self.open = rows & ~fitter.plainly_fit(needs)
        # An envelope may be far harder than any host, and must not use up the hosts' budget.
        self._prober = Fitter(fitter.table, fitter.whole_hosts)
        self._credit = _CREDIT
        self._batches: list[_Batch] = []
        #: Each host's batch, or -1 while it has none.
        self._batch_of: Rows | None = None

    def judge(self, row: int) -> list[Refused]:
        """Settle a host, and with it as many as can be. Return those that do not fit."""
        self._credit += 1
        while self.open[row] and self._credit > 0 and (batch := self._batch_with(row)):
            self._credit -= 1
            if refused := self._sift(batch, row):
                return refused
        if not self.open[row]:
            return []
        self.open[row] = False
        misfit = self._fitter.misfit(self._table.hosts[row], self._needs)
        return [Refused(misfit, np.array([row]))] if misfit else []

    def _sift(self, batch: _Batch, row: int) -> list[Refused]:
        own, *pools = self._fitter.trees(self._table.hosts[row], self._needs)
        envelope = own._replace(free=tuple(batch.free.max(axis=1).tolist()))
        verdict = self._prober.taken_from((envelope, *pools), self._needs)
        if verdict is UNDECIDED:
            self._credit = -len(self.open)
        elif isinstance(verdict, Misfit):
            self._settle(batch.rows)
            return self._in_words(batch, verdict, row)
        else:
            left = np.ones(len(batch.rows), np.bool_)
            for slot, amount in verdict.items():
                if (lacking := left & (batch.free[slot] < amount)).any():
                    self._enter(batch.part(lacking))
                    left ^= lacking
            self._settle(batch.rows.compress(left))
        return []

    def _in_words(self, batch: _Batch, misfit: Misfit, row: int) -> list[Refused]:
        """No host need have the envelope's amounts, so the one that comes closest is asked."""
        hosts = self._table.hosts
        closeness = _closeness(batch, hosts[row].layout, misfit, self._needs)
        closest = batch.rows.compress(closeness == closeness.max())
        speaker = row if row in closest else closest[0]
        own = self._fitter.misfit(hosts[speaker], self._needs)
        assert own, "it has no more than the envelope"
        others = batch.rows.compress(batch.rows != speaker)
        if own.subject == misfit.subject:
            return [Refused(own, np.insert(others, 0, speaker))]
        return [Refused(own, np.array([speaker])), Refused(misfit, others)]

    def _settle(self, rows: Rows) -> None:
        self.open[rows] = False
        self._credit += len(rows) // 2

    def _batch_with(self, row: int) -> _Batch | None:
        """The open hosts that go with this one, if there are enough."""
        if self._batch_of is None:
            self._batch_of = np.full(len(self.open), -1)
        if self._batch_of[row] < 0:
            self._enter(self._alike(row))
        number = self._batch_of[row]
        batch = self._batches[number]
        if not (is_open := self.open.take(batch.rows)).all():
            batch = self._batches[number] = batch.part(is_open)
        return batch if len(batch.rows) >= FEWEST else None

    def _enter(self, batch: _Batch) -> None:
        assert self._batch_of is not None
        self._batch_of[batch.rows] = len(self._batches)
        self._batches.append(batch)

    def _alike(self, row: int) -> _Batch:
        table, needs, whole = self._table, self._needs, self._fitter.whole_hosts
        layouts = table.facts("layout", layout_of).codes
        alike = self.open & (layouts == layouts[row])
        if needs.named_aggregates or table.pools_in(None):
            aggregates = table.aggregates().codes
            alike &= aggregates == aggregates[row]
        if needs.named_trees:
            named = table.named(needs.named_trees)
            alike &= table.named([table.hosts[row].name]) if named[row] else ~named
        rows = alike.nonzero()[0]
        if len(rows) < FEWEST:
            return _Batch(rows, np.empty((0, len(rows)), np.int64))
        packed = table.objects(("free in order", whole), partial(_packed, whole)).take(rows)
        free = np.frombuffer(b"".join(packed.tolist()), np.int64)
        return _Batch(rows, free.reshape(len(rows), len(free) // len(rows)).T.copy())


def _packed(whole: bool, host: Host) -> bytes:
    """In order, so that which of its identical devices are free sets no host apart."""
    return array("q", host.layout.in_order(host.room(whole))).tobytes()


def _closeness(batch: _Batch, layout: Layout, misfit: Misfit, needs: Needs) -> Numbers:
    """How much each host has of what the envelope fell short of, in the place where it did."""
    closeness, place = np.full(len(batch.rows), np.inf), misfit.place or -1
    for name, amount in misfit.wanted or needs.totals.items():
        slots = [
            at
            for at, slot in enumerate(layout.slots)
            if slot.resource_class == name and place >> slot.provider & 1
        ]
        if slots:
            closeness = np.minimum(closeness, batch.free[slots].sum(axis=0) / amount)
    return closeness
