"""Brings a database to this release's format."""

import threading

import sqlalchemy as sa

from scheduler.ledger.database import Database
from scheduler.ledger.schema import FORMAT

# Alembic keeps the running migration in module globals.
_ONE_AT_A_TIME = threading.Lock()


def stored_format(connection: sa.Connection) -> int:
    """The number of the last migration that ran, or 0 for an empty database."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return 0
    return int(connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or 0)


def upgrade(database: Database) -> tuple[int, int]:
    """Run the migrations that are due, and return the format before and after."""
    # Alembic takes longer to import than most commands take to run.
    from alembic import command, config

    with _ONE_AT_A_TIME, database.connect(writing=True) as connection:
        before = stored_format(connection)
        if before < FORMAT:
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", "scheduler.ledger:migrations")
            command.upgrade(settings, "head")
            connection.commit()
        return before, max(before, FORMAT)
