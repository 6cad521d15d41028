"""Bounds the work of a request. Fitting is as hard as bin packing, so some trees take too long."""

#: Dead ends that each search may meet for nothing, so that a large fleet does not add up to many.
FREE_DEAD_ENDS = 50
#: Those that all the searches of one request may meet beyond that, in one aggregate.
DEAD_ENDS = 50_000
#: In a larger forest a dead end costs more time, and counts for more.
_ORDINARY_SIZE = 16

TOO_HARD = (
    f"the search met more than {DEAD_ENDS:,} dead ends, so it is not known whether this fits: "
    "use fewer different groups, or less can_split"
)


class OverBudget(Exception):
    pass


class Budget:
    def __init__(self) -> None:
        self._shared = DEAD_ENDS
        self._free = 0
        self._price = 1
        self._is_optional = False

    def begin(self, providers: int, is_optional: bool) -> None:
        """A search that only improves on a known way gets nothing but the free dead ends."""
        self._is_optional = is_optional
        self._free, self._price = FREE_DEAD_ENDS, max(1, providers // _ORDINARY_SIZE)

    def spend(self) -> None:
        if self._free:
            self._free -= 1
        elif self._shared > 0 and not self._is_optional:
            self._shared -= self._price
        else:
            raise OverBudget
