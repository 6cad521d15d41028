"""Arrays with a value for each host, built on first use and then refreshed row by row."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from scheduler._engine.fleet.host import Host

Mask = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Rows = NDArray[np.intp]

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)


class Recent(dict[Hashable, T]):
    """A cache that drops what was least recently used, since callers choose its keys."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def fetch(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self.recall(key)
        return self.keep(key, make()) if value is None else value

    def recall(self, key: Hashable) -> T | None:
        if (value := self.pop(key, None)) is not None:
            self[key] = value
        return value

    def keep(self, key: Hashable, value: T) -> T:
        self[key] = value
        if len(self) > self._size:
            del self[next(iter(self))]
        return value


class Column:
    def __init__(self, read: Callable[[Host], object], dtype: type[np.generic]) -> None:
        self._read = read
        self._values: NDArray[Any] = np.empty(0, dtype)
        self.stale: set[int] = set()
        #: Rises when a value turns out to differ. Most reports leave most as they were.
        self.changes = 0

    def refresh(self, hosts: Sequence[Host]) -> NDArray[Any]:
        if (known := len(self._values)) < len(hosts):
            added = np.fromiter(map(self._read, hosts[known:]), self._values.dtype)
            self._values = np.concatenate([self._values, added])
            self.stale -= {row for row in self.stale if row >= known}
            self.changes += 1
        if self.stale:
            for row in self.stale:
                if (value := self._read(hosts[row])) != self._values.item(row):
                    self._values[row] = value
                    self.changes += 1
            self.stale.clear()
        return self._values


class Coded(Generic[H]):
    """A dictionary-coded column: a question is put to each distinct value once, not each host."""

    def __init__(self, read: Callable[[Host], H]) -> None:
        self._dictionary: dict[H, int] = {}
        self._answers: Recent[NDArray[Any]] = Recent(256)
        #: Answers spread over the hosts, good until a host's value changes.
        self._spread: Recent[NDArray[Any]] = Recent(16)
        self._distinct: list[H] | None = None
        self.codes: Rows = np.empty(0, np.intp)
        self._column = Column(lambda host: self._encode(read(host)), np.intp)
        self.stale = self._column.stale
        self._changes_seen = 0

    @property
    def is_bloated(self) -> bool:
        """Whether it is mostly values that no host has any more, as happens to a load figure."""
        return len(self._dictionary) > 2 * len(self.codes) + 64

    def refresh(self, hosts: Sequence[Host]) -> None:
        self.codes = self._column.refresh(hosts)
        # Kept between calls, since a plugin's reader may raise with some rows already changed.
        if self._column.changes != self._changes_seen:
            self._changes_seen = self._column.changes
            self._spread.clear()
            self._distinct = None

    def distinct(self, hosts: Mask | None = None) -> list[H]:
        """The values that any of these hosts has, or with None any host."""
        if hosts is None and self._distinct is not None:
            return self._distinct
        counts = np.bincount(self.codes if hosts is None else self.codes.compress(hosts))
        values = list(itertools.compress(self._dictionary, counts.tolist()))
        if hosts is None:
            self._distinct = values
        return values

    def where(self, question: Hashable, holds: Callable[[H], bool]) -> Mask:
        """The hosts whose value `holds`. Equal `question`s must mean the same test."""
        return self._ask(question, holds, np.bool_)

    def map(self, question: Hashable, convert: Callable[[H], float]) -> Numbers:
        return self._ask(question, convert, np.float64)

    def objects(self, question: Hashable, convert: Callable[[H], object]) -> NDArray[np.object_]:
        return self._ask(question, convert, np.object_)

    def _ask(
        self, question: Hashable, answer: Callable[[H], object], dtype: type[np.generic]
    ) -> NDArray[Any]:
        key: tuple[object, ...] = question, dtype
        if (spread := self._spread.recall(key)) is None:
            answers = self._answers.recall(key)
            if answers is None or len(answers) < len(self._dictionary):
                known = np.empty(0, dtype) if answers is None else answers
                unasked = list(self._dictionary)[len(known) :]
                answers = np.concatenate([known, np.fromiter(map(answer, unasked), dtype)])
                self._answers.keep(key, answers)
            spread = self._spread.keep(key, answers.take(self.codes))
            spread.flags.writeable = False
        return spread

    def _encode(self, value: H) -> int:
        return self._dictionary.setdefault(value, len(self._dictionary))
