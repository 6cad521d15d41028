"""Bounds the work of a request. Fitting is as hard as bin packing, so some trees take too long."""

from collections.abc import Callable

#: What each search has for nothing, so that a large fleet or request does not add up to much.
FREE_NEEDS, FREE_DEAD_ENDS = 200, 50
#: The steps that all the searches of one request may take beyond that, on its whole route.
STEPS = 50_000
#: An instance that is placed in vain takes about as long as this many steps.
_PLACING = 10
#: In a larger forest a step takes longer, and counts for more.
_ORDINARY_SIZE = 16

TOO_HARD = f"the search gave up after {STEPS:,} steps, so it is not known whether this fits"


class OverBudget(Exception):
    pass


class Budget:
    def __init__(self, pause: Callable[[], None], is_spent: bool = False) -> None:
        self._pause = pause
        self._shared = 0 if is_spent else STEPS
        self._free = 0
        self._price = 1
        self._is_optional = False

    def begin(self, providers: int, needs: int, is_optional: bool = False) -> None:
        """A search that only improves on a known way gets nothing but what is free."""
        self._free, self._price = FREE_DEAD_ENDS, max(1, providers // _ORDINARY_SIZE)
        self._is_optional = is_optional
        if needs > FREE_NEEDS:
            self._draw(needs - FREE_NEEDS)

    def begin_without_turning_back(self, providers: int, needs: int) -> None:
        """For a first try, which gives up at any dead end."""
        self.begin(providers, needs, is_optional=True)
        self._free = 0

    def dead_end(self) -> None:
        if self._free:
            self._free -= 1
        else:
            self._draw(1)

    def placed_in_vain(self, instances: int) -> bool:
        """Says whether there is anything left for another try."""
        self._shared -= instances * _PLACING
        return self._shared > 0

    def _draw(self, steps: int) -> None:
        if self._is_optional or self._shared <= 0:
            raise OverBudget
        self._pause()
        self._shared -= steps * self._price
