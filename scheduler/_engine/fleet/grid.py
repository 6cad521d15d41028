"""Hosts in rows, and the columns that are kept of them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler._engine.fleet.columns import Coded, Column, H, Mask, Numbers, Recent, Rows
from scheduler._engine.fleet.host import Host

_COLUMNS_KEPT = 128
_COLUMNS_KEPT_FRESH = 16
_ROWS_AT_ONCE = 500


class Grid:
    def __init__(self) -> None:
        self.hosts: list[Host] = []
        self._rows: dict[str, int] = {}
        self._by_name: Rows = np.empty(0, np.intp)
        self._numbers: Recent[Column] = Recent(_COLUMNS_KEPT)
        self._facts: Recent[Coded[Any]] = Recent(_COLUMNS_KEPT)

    def get(self, name: str) -> Host | None:
        return self.hosts[self._rows[name]] if name in self._rows else None

    def row(self, host: Host) -> int:
        return self._rows[host.name]

    def row_named(self, name: str) -> int:
        return self._rows[name]

    def numbers(self, key: Hashable, read: Callable[[Host], float]) -> Numbers:
        """A number for each host, read again when the host or its claims change."""
        column = self._numbers.recall(key) or self._numbers.keep(key, Column(read, np.float64))
        return column.refresh(self.hosts)

    def objects(self, key: Hashable, read: Callable[[Host], object]) -> NDArray[np.object_]:
        """As `numbers`, for any kind of value."""
        column = self._numbers.recall(key) or self._numbers.keep(key, Column(read, np.object_))
        return column.refresh(self.hosts)

    def facts(self, key: Hashable, read: Callable[[Host], H]) -> Coded[H]:
        """A value for each host that no claim can alter, read again when its description does."""
        facts = self._facts.recall(key)
        if not facts or facts.is_bloated:
            facts = self._facts.keep(key, Coded(read))
        if facts.stale or len(facts.codes) != len(self.hosts):
            facts.refresh(self.hosts)
        return facts

    def refresh(self) -> None:
        """Bring the columns that were last used up to date, so that the next call need not."""
        caches: tuple[Recent[Any], ...] = self._numbers, self._facts
        columns = [
            (cache, key, column)
            for cache in caches
            for key, column in list(cache.items())[-_COLUMNS_KEPT_FRESH:]
            if column.stale
        ]
        for cache, key, column in columns:
            try:
                column.refresh(self.hosts)
                if isinstance(column, Coded) and column.is_bloated:
                    del cache[key]
            except Exception:
                del cache[key]  # the next call that reads it will fail, and name the plugin

    def named(self, names: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.hosts), np.bool_)
        mask[[self._rows[name] for name in names if name in self._rows]] = True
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

    def _in_order(self) -> Rows:
        if len(self._by_name) != len(self.hosts):
            self._by_name = np.array([self._rows[name] for name in sorted(self._rows)], np.intp)
        return self._by_name

    def _put_row(self, host: Host) -> None:
        row = self._rows.setdefault(host.name, len(self.hosts))
        self.hosts[row : row + 1] = [host]
        for facts in self._facts.values():
            facts.stale.add(row)

    def _drop_row(self, host: Host) -> None:
        """The rows after it move up, so columns start anew."""
        self.hosts.remove(host)
        self._rows = {other.name: row for row, other in enumerate(self.hosts)}
        self._by_name = np.empty(0, np.intp)
        self._numbers.clear()
        self._facts.clear()
