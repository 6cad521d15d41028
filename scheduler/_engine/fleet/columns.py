"""Hosts in rows, and columns of them: arrays built on first use, then refreshed row by row."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.layer import Layer

Mask = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Rows = NDArray[np.intp]

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

_COLUMNS_KEPT = 128
_COLUMNS_KEPT_FRESH = 16
_ROWS_AT_ONCE = 500


class LruCache(dict[Hashable, T]):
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
    """An array that it has given out never changes, so overlays and paused plans can share it."""

    def __init__(self, read: Callable[[Host], object], dtype: type[np.generic]) -> None:
        self._read = read
        self.values: NDArray[Any] = np.empty(0, dtype)
        self.stale: set[int] = set()

    def overlay(self, size: int, differing: Iterable[int]) -> Self:
        """The column for a table of `size` rows, which differs from this one's in some."""
        column = copy.copy(self)
        column.values = self.values if len(self.values) <= size else self.values[:size]
        column.stale = {row for row in (*self.stale, *differing) if row < size}
        return column

    def refresh(self, hosts: Layer[int, Host]) -> NDArray[Any]:
        values = self.values
        if (known := len(values)) < len(hosts):
            added = map(self._read, map(hosts.__getitem__, range(known, len(hosts))))
            values = np.concatenate([values, np.fromiter(added, values.dtype)])
        for row in self.stale:
            # Most reports leave most values as they were.
            if row < known and (value := self._read(hosts[row])) != values.item(row):
                values = values.copy() if values is self.values else values
                values[row] = value
        self.stale.clear()
        self.values = values
        return values


class CodedColumn(Column, Generic[H]):
    """A dictionary-coded column: a question is put to each distinct value once, not each host."""

    def __init__(self, read: Callable[[Host], H]) -> None:
        dictionary = self._dictionary = dict[H, int]()
        super().__init__(lambda host: dictionary.setdefault(read(host), len(dictionary)), np.intp)
        self._answers: LruCache[NDArray[Any]] = LruCache(256)
        #: Answers spread over the hosts. These two hold for the codes `_spread_over`.
        self._spread: LruCache[NDArray[Any]] = LruCache(16)
        self._distinct: list[H] | None = None
        self._spread_over = self.values

    @property
    def codes(self) -> Rows:
        return self.values

    @property
    def is_bloated(self) -> bool:
        """Whether it is mostly values that no host has any more, as happens to a load figure."""
        return len(self._dictionary) > 2 * len(self.codes) + 64

    def refresh(self, hosts: Layer[int, Host]) -> Rows:
        if (codes := super().refresh(hosts)) is not self._spread_over:
            self._spread, self._distinct, self._spread_over = LruCache(16), None, codes
        return codes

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


class Grid:
    """A row keeps its number for good. A deleted host stays in it until a new host takes it.

    A column's reader must go by the host and the column's key alone, since overlays share it. Take
    what you need from a column before the next pause.
    """

    def __init__(self) -> None:
        self.hosts: Layer[int, Host] = Layer()
        self._rows: Layer[str, int] = Layer()
        self._vacant: frozenset[int] = frozenset()
        self._by_name: Rows | None = None
        self._numbers: LruCache[Column] = LruCache(_COLUMNS_KEPT)
        self._facts: LruCache[CodedColumn[Any]] = LruCache(_COLUMNS_KEPT)
        self._below: Self | None = None

    def overlay(self) -> Self:
        """A snapshot, which can be changed without changing this one."""
        other = copy.copy(self)
        other.hosts, other._rows, other._below = self.hosts.overlay(), self._rows.overlay(), self
        other._numbers, other._facts = LruCache(_COLUMNS_KEPT), LruCache(_COLUMNS_KEPT)
        return other

    def __iter__(self) -> Iterator[Host]:
        """The hosts and pools, without the deleted ones."""
        return map(self.hosts.__getitem__, map(self._rows.__getitem__, self._rows))

    def get(self, name: str) -> Host | None:
        row = self._rows.get(name)
        return None if row is None else self.hosts[row]

    def row(self, host: Host) -> int:
        return self._rows[host.name]

    def row_named(self, name: str) -> int:
        return self._rows[name]

    def numbers(self, key: Hashable, read: Callable[[Host], float]) -> Numbers:
        """A number for each host, read again when the host or its claims change."""
        return self._column(key, read, np.float64).values

    def objects(self, key: Hashable, read: Callable[[Host], object]) -> NDArray[np.object_]:
        """As `numbers`, for any kind of value."""
        return self._column(key, read, np.object_).values

    def facts(self, key: Hashable, read: Callable[[Host], H]) -> CodedColumn[H]:
        """A value of each host. It may read only what `Host.is_described_like` compares."""
        facts = self._facts.recall(key)
        if facts is None and self._below is not None and not self.hosts.own:
            return self._below.facts(key, read)
        if facts is None or (facts.stale and facts.is_bloated):
            if self._below is None or facts is not None:
                facts = CodedColumn(read)
            else:
                facts = self._below.facts(key, read).overlay(len(self.hosts), self.hosts.own)
            self._facts.keep(key, facts).refresh(self.hosts)
        elif facts.stale or not len(facts.values):
            facts.refresh(self.hosts)
        return facts

    def refresh(self) -> None:
        """Bring the columns that were last used up to date, so that the next call need not."""
        caches: tuple[LruCache[Any], ...] = self._numbers, self._facts
        for cache in caches:
            for key, column in list(cache.items())[-_COLUMNS_KEPT_FRESH:]:
                try:
                    column.refresh(self.hosts)
                    if isinstance(column, CodedColumn) and column.is_bloated:
                        del cache[key]
                except Exception:
                    del cache[key]  # the next call that reads it will fail, and name the plugin

    def named(self, names: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.hosts), np.bool_)
        mask[[row for row in map(self._rows.get, names) if row is not None]] = True
        return mask

    def rows(self, mask: Mask) -> Rows:
        """The rows in `mask` by host name, an order that all workers agree on."""
        by_name = self._in_order()
        return by_name.compress(mask.take(by_name))

    def each_row(self, mask: Mask) -> Iterator[int]:
        """As `rows`, for one who may want only the first few."""
        by_name = self._in_order()
        for start in range(0, len(by_name), _ROWS_AT_ONCE):
            some = by_name[start : start + _ROWS_AT_ONCE]
            yield from some[mask[some]].tolist()

    def _column(
        self, key: Hashable, read: Callable[[Host], object], dtype: type[np.generic]
    ) -> Column:
        if (column := self._numbers.recall(key)) is None:
            if self._below is None:
                column = Column(read, dtype)
            else:
                column = self._below._column(key, read, dtype)
                if not self.hosts.own:
                    return column
                column = column.overlay(len(self.hosts), self.hosts.own)
            self._numbers.keep(key, column).refresh(self.hosts)
        elif column.stale or not len(column.values):
            column.refresh(self.hosts)
        return column

    def _in_order(self) -> Rows:
        if self._by_name is None:
            if self._below is not None and not self._rows.own:
                return self._below._in_order()
            self._by_name = np.array([self._rows[name] for name in sorted(self._rows)], np.intp)
        return self._by_name

    def _row_for(self, name: str) -> int:
        row: int | None = self._rows.get(name)
        return next(iter(self._vacant), len(self.hosts)) if row is None else row

    def _put_row(self, row: int, host: Host, is_described_alike: bool) -> None:
        old = self.hosts.get(row)
        if not old or (old.name, old.is_deleted) != (host.name, host.is_deleted):
            if old and self._rows.get(old.name) == row:
                self._rows.put(old.name, None)
            if not host.is_deleted:
                self._rows.put(host.name, row)
            if old or host.is_deleted:
                self._vacant = self._vacant | {row} if host.is_deleted else self._vacant - {row}
            self._by_name = None
        self.hosts.put(row, host)
        facts = () if is_described_alike else self._facts.values()
        for column in (*facts, *self._numbers.values()):
            column.stale.add(row)
