"""The real service in memory, on a clock that only moves when told to."""

import time
from collections.abc import Mapping
from typing import Any

from scheduler.client import Client
from scheduler.errors import InvalidRequest


class Simulation(Client):
    """Starts with `fleet` applied. Other keyword arguments set `[scheduler]` options.

    With the same `seed`, the same calls get the same hosts.
    """

    def __init__(
        self, fleet: Mapping[str, Any] | None = None, *, seed: int = 0, **options: Any
    ) -> None:
        self._seed = str(seed)
        # Whole seconds, so that whole steps add up exactly.
        self._clock = float(int(time.time()))
        super().__init__(connection="sqlite://", **options)
        if fleet is not None:
            self.apply(fleet)

    def advance(self, seconds: float) -> None:
        """Move the clock. Claims expire and silent hosts go down as they would have."""
        if not 0 <= seconds <= 10**10:
            raise InvalidRequest(f"seconds: must be between 0 and 10**10, not {seconds!r}")
        self._clock += seconds

    def _now(self) -> float:
        return self._clock
