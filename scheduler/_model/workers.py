"""What a worker counts and says of itself, for `status`, for metrics and for other workers."""

import bisect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

#: The upper bounds of a histogram's buckets, in seconds. One more holds the rest.
BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
SUM = "sum"

#: A metric's name, the values of its labels, and its value.
Sample = tuple[str, tuple[str, ...], float]
ANNOUNCE_EVERY_S = 2
_DOWN_AFTER_S = 4 * ANNOUNCE_EVERY_S


class Meter:
    """Under the interpreter's lock, threads that race can at worst lose a count."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, tuple[str, ...]], float] = defaultdict(int)
        self._gauges: dict[str, Callable[[], float]] = {}

    def count(self, name: str, *labels: str, by: float = 1) -> None:
        self._values[name, labels] += by

    def time(self, name: str, seconds: float, *labels: str) -> None:
        """It gets one more label: the number of its bucket, or `SUM`."""
        self.count(name, *labels, str(bisect.bisect_left(BOUNDS_S, seconds)))
        self.count(name, *labels, SUM, by=seconds)

    def gauge(self, name: str, read: Callable[[], float]) -> None:
        self._gauges[name] = read

    def samples(self) -> list[Sample]:
        counted: list[Sample] = [(*key, value) for key, value in self._values.copy().items()]
        return counted + [(name, (), read()) for name, read in self._gauges.items()]


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    name: str
    policy_version: int
    #: The aggregates on whose topics it listens.
    topics: tuple[str, ...] = ()
    #: Why it cannot serve some of them.
    problems: dict[str, str] = field(default_factory=dict)
    #: That of the ledger that it wrote this to. A copy of the ledger has another.
    location: str | None = None
    #: What it last asked other workers to find here, as proof that they share its ledger.
    token: str | None = None
    seen_at: float = field(default=0.0, compare=False)
    samples: list[Sample] = field(default_factory=list, compare=False)

    def is_up(self, now: float) -> bool:
        return now - self.seen_at < _DOWN_AFTER_S
