"""A ledger on PostgreSQL or MariaDB, with timeouts for whichever side freezes."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection
from scheduler._ledger.databases.url import refused
from scheduler._ledger.faults import Unusable

_CONNECT_WAIT_S = 5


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


def take_over(backend: str, driver: Any) -> Connection:
    """Each driver is an extra, so it is imported only when needed."""
    if backend == "postgresql":
        from scheduler._ledger.databases.pipeline import Pipeline

        return Pipeline(driver)
    from scheduler._ledger.databases.mariadb import MariaDBConnection

    return MariaDBConnection(driver)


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
