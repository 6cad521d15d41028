"""Connects to SQLite, PostgreSQL or MariaDB so that all three lock and fail alike."""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from scheduler._ledger.databases import servers, sqlite
from scheduler._ledger.databases.connection import Connection
from scheduler._ledger.databases.url import bad_url, parse_url, refused, shown
from scheduler._ledger.faults import Unusable
from scheduler.errors import Unavailable

_LOCK_WAIT_S = 10
# The server ends the transaction of a worker that freezes while it holds the lock.
_IDLE_IN_TRANSACTION_S = 15
_ANSWER_WAIT_S = 20

_LOCK_NOT_AVAILABLE = "55P03"


class Database:
    def __init__(self, url: str, patient: bool = False) -> None:
        """A `patient` one waits for a statement however long it takes, as a migration may."""
        parsed = parse_url(url)
        #: For messages.
        self.name = shown(parsed)
        self.backend = parsed.get_backend_name()
        self.is_sqlite = self.backend == "sqlite"
        answer_wait = None if patient else _ANSWER_WAIT_S
        waits = servers.Waits(_LOCK_WAIT_S, _IDLE_IN_TRANSACTION_S, answer_wait)
        try:
            self._file = sqlite.SQLite(parsed, waits.lock) if self.is_sqlite else None
            self._engine = self._file.engine if self._file else servers.create_engine(parsed, waits)
        except ImportError as problem:
            extra = "postgresql" if self.backend == "postgresql" else "mariadb"
            raise bad_url(f"{problem}; install this package with its [{extra}] extra") from None
        except (sa.exc.ArgumentError, TypeError, ValueError) as problem:
            raise refused(parsed, problem) from None
        #: What `kept` and its connection raise, for `unavailable`.
        self.failures = (self._engine.dialect.loaded_dbapi.Error, Unusable)
        self._kept: tuple[sa.PoolProxiedConnection, Connection] | None = None

    @contextlib.contextmanager
    def connect(self, writing: bool = False) -> Iterator[sa.Connection]:
        """SQLAlchemy's, for the schema. It rolls back unless told to commit."""
        try:
            with self._engine.connect() as connection:
                if self._file:
                    self._file.check_files()
                    if writing:
                        connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
        except sa.exc.DBAPIError as problem:
            raise self.unavailable(problem.orig or problem) from problem
        except Unusable as problem:
            raise self.unavailable(problem) from problem

    def kept(self) -> Connection:
        """The one connection that stays open. The service's lock guards it."""
        if not self._kept:
            handle = self._engine.raw_connection()
            driver = handle.dbapi_connection
            if self._file:
                self._kept = handle, sqlite.SQLiteConnection(driver)
            else:
                self._kept = handle, servers.take_over(self.backend, driver)
        if self._file:
            self._file.check_files()
        return self._kept[1]

    def has_lost_its_connection(self, problem: Any) -> bool:
        if self._file or not self._kept or isinstance(problem, Unusable):
            return False
        return self._engine.dialect.is_disconnect(problem, self._kept[0].dbapi_connection, None)

    def roll_back(self) -> None:
        if self._kept:
            try:
                self._kept[1].roll_back()
            except self.failures:
                self.hang_up()

    def hang_up(self) -> None:
        """On a server. A SQLite connection stays, for the ledger may be in its memory."""
        if self._kept and not self._file:
            (handle, _), self._kept = self._kept, None
            handle.invalidate()

    def unavailable(self, problem: BaseException) -> Unavailable:
        # After a failover, for one, the same address may lead to a server that can write.
        self.hang_up()
        is_ours = isinstance(problem, Unusable)
        cause = str(problem) if is_ours else str(problem).strip().partition("\n")[0]
        if getattr(problem, "sqlstate", None) == _LOCK_NOT_AVAILABLE:
            self._free_the_lock()
        if isinstance(problem, sqlite3.Error):
            cause = sqlite.explained(problem, cause)
        return Unavailable(f"the ledger at {self.name} cannot be used: {cause}")

    def close(self) -> None:
        self.hang_up()
        if self._kept:
            self._kept[0].close()
            self._kept = None
        self._engine.dispose()

    def _free_the_lock(self) -> None:
        from scheduler._ledger.databases.postgresql import end_stalled_writers

        with contextlib.suppress(sa.exc.DBAPIError), self._engine.connect() as connection:
            end_stalled_writers(connection, _LOCK_WAIT_S / 2)
