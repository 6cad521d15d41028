"""Connects to SQLite, PostgreSQL or MariaDB so that all three lock and fail alike."""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
import tenacity

from scheduler.errors import InvalidConfig, Unavailable

_LOCK_WAIT_S = 10
# The server ends the transaction of a worker that freezes while it holds the lock.
_IDLE_IN_TRANSACTION_S = 15
_ANSWER_WAIT_S = 20
_LOCK_NOT_AVAILABLE = "55P03"

_DRIVERS = {"postgresql": "psycopg", "mysql": "pymysql", "mariadb": "pymysql"}


class Database:
    def __init__(self, url: str, patient: bool = False) -> None:
        """A `patient` one waits for a statement however long it takes, as a migration may."""
        try:
            parsed = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise InvalidConfig(
                "[database] connection: is not a URL such as sqlite:///state.db"
            ) from None
        if parsed.drivername in _DRIVERS:
            parsed = parsed.set(drivername=f"{parsed.drivername}+{_DRIVERS[parsed.drivername]}")
        #: For messages. A password may hide in the query as well as in its usual place.
        self.name = parsed.set(query={}).render_as_string(hide_password=True)
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        try:
            self._engine = _create_engine(parsed, None if patient else _ANSWER_WAIT_S)
        except ImportError as problem:
            extra = "postgresql" if parsed.get_backend_name() == "postgresql" else "mariadb"
            raise InvalidConfig(
                f"[database] connection: {problem}; install this package with its [{extra}] extra"
            ) from None
        except sa.exc.ArgumentError as problem:
            raise InvalidConfig(f"[database] connection: {_first_line(problem)}") from None

    @contextlib.contextmanager
    def connect(self, writing: bool = False) -> Iterator[sa.Connection]:
        """A connection that rolls back unless told to commit. Any failure is `Unavailable`."""
        try:
            with self._engine.connect() as connection:
                if writing and self.is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
        except sa.exc.DBAPIError as problem:
            if getattr(problem.orig, "sqlstate", None) == _LOCK_NOT_AVAILABLE:
                self._free_the_lock()
            raise Unavailable(
                f"the ledger at {self.name} cannot be used: {_first_line(problem.orig)}"
            ) from problem

    def close(self) -> None:
        self._engine.dispose()

    def _free_the_lock(self) -> None:
        from scheduler.ledger.postgresql import end_stalled_writers

        with contextlib.suppress(sa.exc.DBAPIError), self._engine.connect() as connection:
            end_stalled_writers(connection, _LOCK_WAIT_S / 2)


def _create_engine(url: sa.URL, answer_wait_s: int | None) -> sa.Engine:
    backend = url.get_backend_name()
    if backend == "sqlite":
        # One connection, which an in-memory database needs. The service's lock guards it.
        arguments = {"timeout": _LOCK_WAIT_S, "check_same_thread": False, "isolation_level": None}
        engine = sa.create_engine(url, connect_args=arguments, poolclass=sa.StaticPool)
        sa.event.listen(engine, "connect", _prepare_sqlite)
        return engine
    if backend not in _DRIVERS:
        raise sa.exc.ArgumentError(
            f"must begin with sqlite, postgresql or mariadb, not {backend!r}"
        )

    if backend == "postgresql":
        patience: dict[str, int | None] = {"tcp_user_timeout": _ANSWER_WAIT_S * 1000}
        session = [
            f"SET lock_timeout = '{_LOCK_WAIT_S}s'",
            f"SET idle_in_transaction_session_timeout = '{_IDLE_IN_TRANSACTION_S}s'",
        ]
    else:
        patience = {"read_timeout": answer_wait_s, "write_timeout": answer_wait_s}
        session = [
            f"SET SESSION lock_wait_timeout = {_LOCK_WAIT_S}",
            f"SET SESSION innodb_lock_wait_timeout = {_LOCK_WAIT_S}",
            f"SET SESSION idle_transaction_timeout = {_IDLE_IN_TRANSACTION_S}",
            # The same, for one that freezes halfway through a statement or its result.
            f"SET SESSION net_read_timeout = {_IDLE_IN_TRANSACTION_S}",
            f"SET SESSION net_write_timeout = {_IDLE_IN_TRANSACTION_S}",
        ]
    defaults = {"connect_timeout": 5, **patience}
    engine = sa.create_engine(
        url,
        connect_args={name: value for name, value in defaults.items() if name not in url.query},
        # After waiting for the lock, a writer must see what its last holder wrote.
        isolation_level="READ COMMITTED",
    )

    if url.get_driver_name() == "psycopg":
        from scheduler.ledger.postgresql import ImpatientConnection

        @sa.event.listens_for(engine, "do_connect")
        def connect(_: object, __: object, arguments: Any, options: Any) -> Any:
            connection = ImpatientConnection.connect(*arguments, **options)
            connection.patience_s = answer_wait_s
            return connection

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: object) -> None:
        with connection.cursor() as cursor:
            for statement in session:
                cursor.execute(statement)
        connection.commit()

    return engine


# Turning WAL on ignores the busy timeout, so it fails when two processes create the file at once.
@tenacity.retry(
    retry=tenacity.retry_if_exception_message(match="database is locked"),
    wait=tenacity.wait_random(0.01, 0.1),
    stop=tenacity.stop_after_delay(_LOCK_WAIT_S),
    reraise=True,
)
def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")


def _first_line(problem: object) -> str:
    return str(problem).strip().partition("\n")[0]
