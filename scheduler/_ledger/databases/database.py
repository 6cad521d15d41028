"""Connects to SQLite, PostgreSQL or MariaDB so that all three lock, wait and fail alike.

No error repeats any part of the password in `[database] connection`.
"""

import contextlib
import re
import sqlite3
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from scheduler._ledger.databases import sqlite
from scheduler._ledger.databases.connection import Connection, ServerConnection, Unusable
from scheduler.errors import InvalidConfig, Unavailable

_CONNECT_WAIT_S = 5
_LOCK_WAIT_S = 10
# The server ends the transaction of a worker that falls silent while it holds the lock: soon, or
# later if the worker has said that it will take long.
_IDLE_IN_TRANSACTION_S, _IDLE_IN_LONG_WORK_S = 3, 15
_ANSWER_WAIT_S = 20
_PROBE_WAIT_S = 1.5
_LOCK_NOT_AVAILABLE = "55P03"


@dataclass(frozen=True, slots=True)
class Waits:
    """In seconds."""

    lock: int
    #: The server's, for a worker that holds the lock.
    worker: int
    #: A worker's, for the server. None is without end.
    answer: int | None


def create_engine(url: sa.URL, waits: Waits) -> sa.Engine:
    defaults: dict[str, int | None] = {"connect_timeout": _CONNECT_WAIT_S}
    if url.get_backend_name() == "postgresql":
        defaults["tcp_user_timeout"] = (waits.answer or 0) * 1000
        settings = [
            f"SET lock_timeout = '{waits.lock}s'",
            f"SET idle_in_transaction_session_timeout = '{waits.worker}s'",
            # A plan that was prepared while its table was small would scan it as it grows. JIT
            # would then take the scans that remain for costly, and compile them each time.
            "SET enable_seqscan = off",
            "SET jit = off",
        ]
    else:
        defaults["read_timeout"] = defaults["write_timeout"] = waits.answer
        settings = [
            f"SET lock_wait_timeout = {waits.lock}, innodb_lock_wait_timeout = {waits.lock}",
            # The last two are for a worker that freezes halfway through a statement or its result.
            f"SET idle_transaction_timeout = {waits.worker}, "
            f"net_read_timeout = {waits.worker}, net_write_timeout = {waits.worker}",
        ]
    engine = sa.create_engine(
        url,
        connect_args={name: value for name, value in defaults.items() if name not in url.query},
        # After waiting for the lock, a writer must see what its last holder wrote.
        isolation_level="READ COMMITTED",
        poolclass=sa.NullPool,
    )

    has_worked = False

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: Any, _: object, arguments: Any, options: dict[str, Any]) -> Any:
        try:
            return _connect(dialect, arguments, options, waits)
        except (TypeError, ValueError, OSError, dialect.loaded_dbapi.ProgrammingError) as problem:
            refusal = refused(url, problem)
            # The URL is right, then, and a file that it names may only be away for a moment.
            raise (Unusable(str(refusal)) if has_worked else refusal) from None

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: object) -> None:
        nonlocal has_worked
        has_worked = True
        with connection.cursor() as cursor:
            for statement in settings:
                cursor.execute(statement)
        connection.commit()

    return engine


def _take_over(backend: str, driver: Any) -> ServerConnection:
    """Each driver is an extra, so it is imported only when needed."""
    if backend == "postgresql":
        from scheduler._ledger.databases.postgresql import Pipeline

        return Pipeline(driver, _IDLE_IN_TRANSACTION_S, _IDLE_IN_LONG_WORK_S)
    from scheduler._ledger.databases.mariadb import MariaDBConnection

    return MariaDBConnection(driver, _IDLE_IN_TRANSACTION_S, _IDLE_IN_LONG_WORK_S)


def _connect(dialect: Any, arguments: Any, options: dict[str, Any], waits: Waits) -> Any:
    if dialect.driver == "psycopg":
        from scheduler._ledger.databases.postgresql import ImpatientConnection

        connection = ImpatientConnection.connect(*arguments, **options)
        connection.patience_s = waits.answer
        # In another, a name that is not ASCII could fail to be stored, or count as too long.
        if (encoding := connection.pgconn.parameter_status(b"server_encoding")) != b"UTF8":
            connection.close()
            raise Unusable(
                f"its encoding is {(encoding or b'').decode()}; "
                "create it with createdb --encoding=UTF8 --template=template0"
            )
        return connection
    if dialect.driver == "pymysql" and "password" in options:
        # It would encode this as Latin-1, and quote any character that is not.
        options = options | {"password": options["password"].encode()}
    return dialect.connect(*arguments, **options)


class Database:
    def __init__(self, url: str, patient: bool = False) -> None:
        """A `patient` one waits for a statement however long it takes, as a migration may."""
        parsed = parse_url(url)
        #: For messages.
        self.name = shown(parsed)
        self.backend = parsed.get_backend_name()
        self.is_sqlite = self.backend == "sqlite"
        answer_wait = None if patient else _ANSWER_WAIT_S
        waits = Waits(_LOCK_WAIT_S, _IDLE_IN_LONG_WORK_S, answer_wait)
        try:
            self._file = sqlite.SQLite(parsed, waits.lock) if self.is_sqlite else None
            self._engine = self._file.engine if self._file else create_engine(parsed, waits)
        except ImportError as problem:
            extra = "postgresql" if self.backend == "postgresql" else "mariadb"
            raise bad_url(f"{problem}; install this package with its [{extra}] extra") from None
        except (sa.exc.ArgumentError, TypeError, ValueError) as problem:
            raise refused(parsed, problem) from None
        #: What `kept` and its connection raise, for `unavailable`.
        self.failures = (self._engine.dialect.loaded_dbapi.Error, Unusable)
        self._kept: tuple[sa.PoolProxiedConnection, Connection] | None = None
        #: Why nothing is even tried, until a probe gets an answer.
        self._lost: str | None = None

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
        """The one connection that stays open. It is for the thread that has the turn."""
        if cause := self._lost:
            raise Unusable(cause)
        if not self._kept:
            handle = self._engine.raw_connection()
            driver = handle.dbapi_connection
            if self._file:
                self._kept = handle, sqlite.SQLiteConnection(driver)
            else:
                self._kept = handle, _take_over(self.backend, driver)
        if self._file:
            self._file.check_files()
        return self._kept[1]

    def watch(self, is_stalled: bool) -> None:
        """From another thread. If the server is silent to a new connection too, all waits end."""
        if self._file or not (is_stalled or self._lost):
            return
        probe, began = threading.Thread(target=self._try_to_connect, daemon=True), time.monotonic()
        probe.start()
        probe.join(_PROBE_WAIT_S)
        # If this process was frozen meanwhile, the server is not to blame.
        is_silent = probe.is_alive() and time.monotonic() - began < 2 * _PROBE_WAIT_S
        self._lost = f"no answer in {_PROBE_WAIT_S} s" if is_silent else None
        if self._lost and (kept := self._kept):
            kept[1].cut()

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
            (handle, connection), self._kept = self._kept, None
            handle.invalidate()
            connection.cut()

    def unavailable(self, problem: BaseException) -> Unavailable:
        # After a failover, for one, the same address may lead to a server that can write.
        self.hang_up()
        is_ours = isinstance(problem, Unusable)
        cause = self._lost or (str(problem) if is_ours else str(problem).strip().partition("\n")[0])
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

    def _try_to_connect(self) -> None:
        """A refusal is an answer too, and calls will get the same."""
        with contextlib.suppress(Exception):
            self._engine.raw_connection().close()

    def _free_the_lock(self) -> None:
        from scheduler._ledger.databases.postgresql import end_stalled_writers

        with contextlib.suppress(sa.exc.DBAPIError), self._engine.connect() as connection:
            end_stalled_writers(connection, _LOCK_WAIT_S / 2)


_DRIVERS = {"sqlite": "pysqlite", "postgresql": "psycopg", "mysql": "pymysql", "mariadb": "pymysql"}

# An @ in a password, before the host or in the query. Its rest would be taken for the host.
_STRAY_AT = re.compile(r"://[^:]*:[^@]*@.*@|pass(word|wd)=.*@", re.DOTALL | re.IGNORECASE)
_ESCAPES = "in a password, write @ as %40, ? as %3F, & as %26 and % as %25"


def parse_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise bad_url(f"is not a URL such as sqlite:///state.db; {_ESCAPES}") from None
    backend = url.get_backend_name()
    if backend == "sqlite":
        if url.username or url.password or url.host or url.port:
            raise bad_url("must be like sqlite:///relative.db or sqlite:////absolute/path.db")
    elif backend not in _DRIVERS:
        raise bad_url(f"must begin with sqlite, postgresql or mariadb, not {backend!r}")
    elif _STRAY_AT.search(str(text)) or _shows_too_much(url):
        raise bad_url(f"must be like {backend}://USER:PASSWORD@HOST/DB; {_ESCAPES}")
    driver = _DRIVERS[backend]
    if url.drivername not in (backend, f"{backend}+{driver}"):
        raise bad_url(f"must begin with {backend}://, as only the driver {driver} is supported")
    return url.set(drivername=f"{backend}+{driver}") if backend != "sqlite" else url


def shown(url: sa.URL) -> str:
    """A password may hide in the query as well as in its usual place."""
    return url.set(query={}).render_as_string(hide_password=True)


def refused(url: sa.URL, problem: Exception) -> InvalidConfig:
    """For a URL that the driver will not take. After a stray &, its options are a password's."""
    if any("pass" in option.lower() for option in url.query):
        return bad_url(f"the driver refuses one of its options; {_ESCAPES}")
    return bad_url(str(problem).strip().partition("\n")[0])


def _shows_too_much(url: sa.URL) -> bool:
    """A slip has put the login or the query among the parts that messages name."""
    strays = [("[?]", url.username), ("[@=]", url.host), ("[@=:]", url.database)]
    return any(re.search(stray, part or "") for stray, part in strays)


def bad_url(cause: str) -> InvalidConfig:
    return InvalidConfig(f"[database] connection: {cause}")
