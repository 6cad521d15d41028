"""When to look at which host again, although nothing says that it has changed."""

import heapq
from collections.abc import Collection, Iterable

# A build that fails, or a move that ends, frees its room within about this many seconds.
_FOLLOW_UPS_S = (2, 10, 60)


class Agenda:
    def __init__(self) -> None:
        self._looks: list[tuple[float, str]] = []
        #: The time of each followed host's last look. The one most lately followed comes last.
        self._followed: dict[str, float] = {}

    def follow(self, roots: Iterable[str], now: float) -> None:
        for root in roots:
            self._followed.pop(root, None)
            self._followed[root] = now + _FOLLOW_UPS_S[-1]
            for wait in _FOLLOW_UPS_S:
                heapq.heappush(self._looks, (now + wait, root))

    def spread(self, roots: Collection[str], now: float, span: float) -> None:
        # In the same order each time, so that no host waits much longer than the span.
        for turn, root in enumerate(sorted(roots), 1):
            heapq.heappush(self._looks, (now + span * turn / len(roots), root))

    def followed(self, most: int) -> list[str]:
        return list(self._followed)[-most:]

    def take_due(self, now: float) -> set[str]:
        due = set()
        while self._looks and self._looks[0][0] <= now:
            due.add(root := heapq.heappop(self._looks)[1])
            if self._followed.get(root, now) <= now:
                self._followed.pop(root, None)
        return due
