"""The sizes of the instances that an aggregate has lately been asked for."""

from collections import Counter

from scheduler._model.amounts import Allocations

#: How many instances are remembered.
WINDOW = 2000

Size = tuple[tuple[str, int], ...]


class Mix:
    def __init__(self) -> None:
        self._recent: dict[str, Allocations] = {}
        self._unseen = 0
        self._sizes: Counter[Size] = Counter()

    def note(self, instance_uuid: str, allocations: Allocations) -> None:
        """An instance counts once, however often it asks."""
        self._unseen += instance_uuid not in self._recent
        self._recent[instance_uuid] = allocations
        if len(self._recent) > WINDOW:
            del self._recent[next(iter(self._recent))]

    def sizes(self) -> Counter[Size]:
        """The same object until a fifth of the mix is new, so that work based on it can be kept."""
        if self._unseen * 5 >= len(self._recent) > 0:
            self._sizes, self._unseen = Counter(map(_size, self._recent.values())), 0
        return self._sizes


def _size(allocations: Allocations) -> Size:
    totals: Counter[str] = Counter()
    for amounts in allocations.values():
        totals.update(amounts)
    return tuple(sorted(totals.items()))
