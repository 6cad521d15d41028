"""Counts a lease as the larger of its holds and its instances, since those draw on these."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from scheduler._model.claim import Claim

K = TypeVar("K", bound=Hashable)


class Larger(Generic[K]):
    def __init__(self) -> None:
        #: What instances have, and what holds have.
        self._totals: dict[K, list[int]] = {}

    def add(self, key: K, claim: Claim, amount: int) -> int:
        """Return by how much that changes the larger of the two."""
        totals = self._totals.pop(key, [0, 0])
        before = max(totals)
        totals[claim.is_hold] += amount
        if any(totals):
            self._totals[key] = totals
        return max(totals) - before
