"""Connects to SQLite, PostgreSQL or MariaDB so that all three lock and fail alike."""

import contextlib
import sqlite3
from collections.abc import Iterator

import sqlalchemy as sa

from scheduler.errors import Unavailable
from scheduler.ledger import servers, sqlite
from scheduler.ledger.faults import Unusable
from scheduler.ledger.url import bad_url, parse_url, refused, shown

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

    @contextlib.contextmanager
    def connect(self, writing: bool = False) -> Iterator[sa.Connection]:
        """A connection that rolls back unless told to commit. Any failure is `Unavailable`."""
        try:
            with self._engine.connect() as connection:
                if self._file:
                    self._file.check_files()
                    if writing:
                        connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
        except sa.exc.DBAPIError as problem:
            if getattr(problem.orig, "sqlstate", None) == _LOCK_NOT_AVAILABLE:
                self._free_the_lock()
            cause = str(problem.orig).strip().partition("\n")[0]
            if isinstance(problem.orig, sqlite3.Error):
                cause = sqlite.explained(problem.orig, cause)
            raise self._unavailable(cause) from problem
        except Unusable as problem:
            raise self._unavailable(str(problem)) from problem

    def close(self) -> None:
        self._engine.dispose()

    def _unavailable(self, cause: str) -> Unavailable:
        return Unavailable(f"the ledger at {self.name} cannot be used: {cause}")

    def _free_the_lock(self) -> None:
        from scheduler.ledger.postgresql import end_stalled_writers

        with contextlib.suppress(sa.exc.DBAPIError), self._engine.connect() as connection:
            end_stalled_writers(connection, _LOCK_WAIT_S / 2)
