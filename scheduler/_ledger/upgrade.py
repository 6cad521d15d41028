"""Brings a database to this release's format."""

import contextlib
import threading
from collections.abc import Iterator

import sqlalchemy as sa

from scheduler._ledger.databases.database import Database
from scheduler._ledger.faults import Unusable
from scheduler._ledger.formats import stored_format
from scheduler._ledger.schema import FORMAT

_MIGRATIONS = "scheduler._ledger:migrations"
# Alembic keeps the running migration in module globals.
_ONE_AT_A_TIME = threading.Lock()

_POSTGRESQL_LOCK = int.from_bytes(b"ledger")
_MARIADB_LOCK = "concat('scheduler.', crc32(database()))"


def upgrade(database: Database, to: int = FORMAT) -> tuple[int, int]:
    """Run the migrations that are due, and return the format before and after."""
    # Alembic takes longer to import than most commands take to run.
    from alembic import command, config

    with _ONE_AT_A_TIME, database.connect(writing=True) as connection, _alone(connection):
        before = stored_format(connection)
        if before < to:
            if before and connection.dialect.name == "postgresql":
                # Every session begins with this table, so none can then deadlock with a migration.
                connection.exec_driver_sql("LOCK TABLE head")
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", _MIGRATIONS)
            command.upgrade(settings, f"{to:04}")
            connection.commit()
        return before, max(before, to)


@contextlib.contextmanager
def _alone(connection: sa.Connection) -> Iterator[None]:
    """Keeps out other processes' upgrades. On SQLite, writing does that."""
    dialect = connection.dialect.name
    if dialect == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRESQL_LOCK)))
    if dialect in ("postgresql", "sqlite"):
        yield
        return
    if not connection.scalar(sa.text(f"SELECT get_lock({_MARIADB_LOCK}, @@lock_wait_timeout)")):
        raise Unusable("another upgrade is running; try again when it has ended")
    try:
        yield
    finally:
        connection.invalidate()  # the lock goes with the connection
