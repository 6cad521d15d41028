"""The claims inside leases, as columns."""

from collections import defaultdict

import numpy as np

from scheduler._engine.fleet.columns import Mask, Numbers, Rows
from scheduler._model.claim import Claim

#: Stands beside the resource classes. Each hold has one of it.
PRESENCE = "presence"


class Timeline:
    """Each claim has a slot. A free slot starts at infinity, so it overlaps nothing."""

    def __init__(self) -> None:
        self.starts: Numbers = np.empty(0)
        self.ends: Numbers = np.empty(0)
        self.rows: Rows = np.empty(0, np.intp)
        #: What each hold has of each class on its host. An instance draws on those, so has none.
        self.amounts: dict[str, Numbers] = defaultdict(lambda: np.zeros(len(self.starts)))
        self.ids: list[str] = []
        self.slots: dict[str, int] = {}
        self._free: list[int] = []

    def overlapping(self, start: float, end: float) -> Mask:
        return (self.starts < end) & (self.ends > start)

    def put(self, claim: Claim, row: int) -> None:
        self.drop(claim.id)
        if not self._free:
            self._grow()
        slot = self.slots[claim.id] = self._free.pop()
        self.ids[slot], self.rows[slot] = claim.id, row
        self.starts[slot], self.ends[slot] = claim.since, claim.until
        if claim.is_hold:
            self.amounts[PRESENCE][slot] = 1
            for _, name, amount in claim.portion(claim.host).parts():
                self.amounts[name][slot] += amount

    def drop(self, claim_id: str) -> None:
        if (slot := self.slots.pop(claim_id, None)) is not None:
            self._free.append(slot)
            self.starts[slot] = np.inf
            for column in self.amounts.values():
                column[slot] = 0

    def _grow(self) -> None:
        size = len(self.ids)
        more = max(size, 64)
        self._free = list(reversed(range(size, size + more)))
        self.ids += [""] * more
        self.starts = np.pad(self.starts, (0, more), constant_values=np.inf)
        self.ends, self.rows = np.pad(self.ends, (0, more)), np.pad(self.rows, (0, more))
        self.amounts.update({name: np.pad(of, (0, more)) for name, of in self.amounts.items()})
