"""The connection that a ledger keeps open. It runs statements on the driver itself."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import sqlalchemy as sa

from scheduler._ledger.databases.statements import Statement, Values, batches, compiled

T = TypeVar("T")
Row = tuple[Any, ...]
Query = tuple[Statement, Values]

NO_VALUES: Values = {}
_COMMIT, _ROLLBACK = sa.text("COMMIT"), sa.text("ROLLBACK")


class Connection:
    """Outside a transaction, each statement stands alone. Errors are the driver's own."""

    backend: str
    _BEGIN: Statement
    #: One row, which differs between a ledger and a copy of it, by whatever address it is read.
    _LOCATION: Statement

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._cursor = driver.cursor()
        self._is_in_transaction = False

    def read(self, statement: Statement, values: Values = NO_VALUES) -> list[Row]:
        sql, arrange = compiled(statement, self.backend)
        self._cursor.execute(sql, arrange(values))
        return list(self._cursor.fetchall())

    def column(self, statement: Statement, values: Values = NO_VALUES) -> list[Any]:
        return [value for (value,) in self.read(statement, values)]

    def scalar(self, statement: Statement, values: Values = NO_VALUES) -> Any:
        """The first value of the first row, or None."""
        rows = self.read(statement, values)
        return rows[0][0] if rows else None

    def stream(self, statement: Statement, convert: Callable[[Row], T]) -> list[T]:
        """As `read`, for more rows than should be in memory at once beside what they become."""
        sql, arrange = compiled(statement, self.backend)
        with contextlib.closing(self._unbuffered_cursor()) as cursor:
            cursor.execute(sql, arrange(NO_VALUES))
            return list(map(convert, cursor))

    def location(self) -> Row:
        return self.read(self._LOCATION)[0]

    def expect(self, queries: Iterable[Query]) -> None:
        """These are likely to follow the next `read`, and may share its round trip."""

    def write(self, statement: Statement, values: Values = NO_VALUES) -> None:
        """It may be put off until the next read or the commit, and fail only then."""
        sql, arrange = compiled(statement, self.backend)
        self._cursor.execute(sql, arrange(values))

    def write_each(self, statement: Statement, rows: Iterable[Values]) -> None:
        sql, arrange = compiled(statement, self.backend)
        self._cursor.executemany(sql, list(map(arrange, rows)))

    def write_among(self, statement: Statement, keys: Iterable[str]) -> None:
        for batch in batches(keys):
            self.write(statement, batch)

    def begin(self) -> None:
        self._is_in_transaction = True
        self.write(self._BEGIN)

    def commit(self) -> None:
        self.write(_COMMIT)
        self._flush()
        self._is_in_transaction = False

    def roll_back(self) -> None:
        """Undo what has not been committed, if anything."""
        if self._is_in_transaction:
            self._is_in_transaction = False
            self.write(_ROLLBACK)
            self._flush()

    def _flush(self) -> None:
        """Do the writes that were put off."""

    def _unbuffered_cursor(self) -> Any:
        return self._driver.cursor()
