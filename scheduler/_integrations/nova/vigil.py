"""Tells whether the conductor is still waiting for an answer.

It gives up when it has heard nothing for its `rpc_response_timeout`, but its request stays in the
queue. A request carries only the time at which the user made it, which may be long before it was
sent. So the gateway keeps sending itself marks: while those arrive promptly, so do requests.
"""

import math
from collections.abc import Callable

MARK_EVERY_S = 1
# A mark that takes longer, or a longer gap between two, is a lapse.
_LAPSE_S = 4


class GivenUp(Exception):
    pass


class Vigil:
    def __init__(self, clock: Callable[[], float], longest_wait: float) -> None:
        self._clock, self._longest_wait = clock, longest_wait
        self._last_lapse = clock()
        self._last_mark = -math.inf

    def note_mark(self, sent_at: float) -> None:
        now = self._clock()
        if now - min(sent_at, self._last_mark) > _LAPSE_S:
            self._last_lapse = now
        self._last_mark = now

    def checker(self, asked_at: float | None, patience: float | None) -> Callable[[], None]:
        """For a request that has just come. Its caller bears `patience` seconds of silence."""
        arrived_at = self._clock()

        def check() -> None:
            now = self._clock()
            age = now - (arrived_at if asked_at is None else asked_at)
            # What had piled up during a lapse may come just after its end.
            has_lapsed = (
                arrived_at - self._last_lapse < _LAPSE_S or now - self._last_mark > _LAPSE_S
            )
            is_late = has_lapsed and patience and age > patience
            if is_late or age > self._longest_wait:
                raise GivenUp(f"the request is {age:.0f} s old, and its caller may have given up")

        return check
