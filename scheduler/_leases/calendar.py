"""The fleet as it will be during any window of time.

A window is an ordinary table that has only the claims which overlap it. So every filter, weigher
and group rule works there unchanged. Moving the window enters and removes only the difference.
"""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from scheduler._engine.fleet.columns import Mask
from scheduler._engine.fleet.table import HostTable
from scheduler._leases import twin
from scheduler._leases.timeline import Timeline
from scheduler._model.claim import Claim


class Calendar:
    """Each table that it gives is valid until it is next used."""

    def __init__(self, present: HostTable) -> None:
        self.present = present
        self.timeline = Timeline()
        self._window, self._best = twin.over_time(present), twin.at_best(present)
        self._claims: dict[str, Claim] = {}
        #: What the window's table has, which slots that was for, and which claims have changed.
        self._shown: dict[str, Claim] = {}
        self._overlap: Mask = np.empty(0, np.bool_)
        self._stale: dict[str, None] = {}
        for host in present.hosts:
            self.change(put=[*host.claims.values(), *host.holds.values()])

    def redescribe(self, host: str) -> None:
        self._window.stale.add(host)
        self._best.stale.add(host)

    def change(self, put: Iterable[Claim] = (), drop: Iterable[Claim] = ()) -> None:
        for claim in drop:
            self._claims.pop(claim.id, None)
            self.timeline.drop(claim.id)
            if claim.id in self._shown:
                self._stale[claim.id] = None
            else:
                self._stale.pop(claim.id, None)
        for claim in put:
            self._claims[claim.id] = claim
            self._stale[claim.id] = None
            if claim.within:
                self.timeline.put(claim, self.present.row_named(claim.host))
            else:
                self.timeline.drop(claim.id)

    @contextlib.contextmanager
    def supposing(
        self, put: Collection[Claim] = (), drop: Collection[Claim] = ()
    ) -> Iterator[None]:
        before = [self._claims[c.id] for c in (*put, *drop) if c.id in self._claims]
        self.change(put, drop)
        try:
            yield
        finally:
            self.change(before, put)

    def during(self, start: float, end: float) -> HostTable:
        table, timeline = self._window.table(), self.timeline
        overlap = timeline.overlapping(start, end)
        crossed = overlap.copy()
        crossed[: len(self._overlap)] ^= self._overlap
        self._stale |= dict.fromkeys(timeline.ids[slot] for slot in np.flatnonzero(crossed))
        entering, leaving = [], []
        for key in self._stale:
            slot = timeline.slots.get(key)
            due = self._claims.get(key) if slot is None or overlap[slot] else None
            if (shown := self._shown.pop(key, None)) != due:
                leaving += [shown] if shown else []
                entering += [due] if due else []
            if due:
                self._shown[key] = due
        self._overlap, self._stale = overlap, {}
        table.change_claims(entering, leaving)
        return table

    def running(self) -> HostTable:
        """With only what has begun: that counts from all time, so it alone overlaps 1970."""
        return self.during(-math.inf, 0)

    def at_best(self) -> HostTable:
        return self._best.table()

    def starts_between(self, after: int, before: int) -> list[int]:
        starts = self.timeline.starts
        return [int(start) for start in np.unique(starts[(after < starts) & (starts < before)])]

    def leases_during(self, start: float, end: float) -> set[str]:
        slots = np.flatnonzero(self.timeline.overlapping(start, end))
        return {self._claims[self.timeline.ids[slot]].lease_id or "" for slot in slots}
