"""Tells which format a database holds, and brings it to this release's."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Unusable, damaged
from scheduler._ledger.databases.database import Database
from scheduler._ledger.schema import FORMAT, head, metadata

_VERSIONS = sa.table("alembic_version", sa.column("version_num"))
# That of release 0.1.0. No migration starts from an earlier one.
_FIRST_RELEASED_FORMAT = 4
_MIGRATIONS = "scheduler._ledger:migrations"
# Alembic keeps the running migration in module globals.
_ONE_AT_A_TIME = threading.Lock()
_POSTGRESQL_LOCK = int.from_bytes(b"ledger")
_MARIADB_LOCK = "concat('scheduler.', crc32(database()))"


def stored_format(connection: sa.Connection) -> int:
    """The number of the last migration that ran, or 0 for an empty database."""
    inspector = sa.inspect(connection)
    tables = set(inspector.get_table_names())
    if not tables:
        return 0
    is_ours = "head" in tables and any(
        column["name"] == "ledger_id" for column in inspector.get_columns("head")
    )
    versions = connection.scalars(_VERSIONS.select()).all() if _VERSIONS.name in tables else None
    if versions == [] and _is_half_created(connection, tables):
        return 0
    if not is_ours:
        raise Unusable(
            "it has tables, but not a ledger's, and was left as it is; "
            "name an empty database or a new file, or restore a backup"
        )
    usable_head(connection.execute(head.select()).all())
    if not (versions and str(versions[0]).isdecimal() and int(versions[0])):
        raise damaged("alembic_version does not hold its format")
    if (found := int(versions[0])) < _FIRST_RELEASED_FORMAT:
        raise Unusable(
            f"its format is {found}, from before the first release, and it was left as it is; "
            "run 'scheduler db upgrade' with release 0.1.0 first, or name an empty database"
        )
    return found


def usable_head(rows: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """The one row of the table `head`, if it lets this release in."""
    if len(rows) != 1:
        raise damaged(f"the table head has {len(rows)} rows, not 1")
    _, revision, oldest_usable_format = rows[0][:3]
    if not (isinstance(revision, int) and isinstance(oldest_usable_format, int)):
        raise damaged("the table head does not hold numbers")
    if oldest_usable_format > FORMAT:
        raise Unusable(
            f"it needs a newer release: its format is {oldest_usable_format} or later, and "
            f"this one's is {FORMAT}; upgrade this program, or restore an older backup"
        )
    return rows[0]


def _is_half_created(connection: sa.Connection, tables: set[str]) -> bool:
    """MariaDB keeps the tables of a first migration that was interrupted."""
    if not tables <= {_VERSIONS.name, *metadata.tables}:
        return False
    rows = (sa.select(sa.literal(1)).select_from(sa.table(name)).limit(1) for name in tables)
    return connection.dialect.name in ("mysql", "mariadb") and not any(map(connection.scalar, rows))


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
