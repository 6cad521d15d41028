"""Counts a lease as the larger of its holds and its instances, since those draw on these."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from scheduler._model.claim import Claim

K = TypeVar("K", bound=Hashable)


class Larger(Generic[K]):
    def __init__(self) -> None:
        #: What instances have, and what holds have.
        self._totals: dict[K, tuple[int, int]] = {}

    def __copy__(self) -> "Larger[K]":
        other = Larger[K]()
        other._totals = self._totals.copy()
        return other

    def add(self, key: K, claim: Claim, amount: int) -> int:
        """Return by how much that changes the larger of the two."""
        drawn, held = before = self._totals.pop(key, (0, 0))
        totals = (drawn, held + amount) if claim.is_hold else (drawn + amount, held)
        if any(totals):
            self._totals[key] = totals
        return max(totals) - max(before)
