"""Tells what a database holds: nothing, a ledger that this release can use, or something else."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from scheduler._ledger.faults import Unusable, damaged
from scheduler._ledger.schema import FORMAT, head, metadata

_VERSIONS = sa.table("alembic_version", sa.column("version_num"))
# That of release 0.1.0. No migration starts from an earlier one.
_FIRST_RELEASED_FORMAT = 4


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
