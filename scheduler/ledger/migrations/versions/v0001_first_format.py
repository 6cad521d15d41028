"""Create the ledger."""

import uuid
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

NAME = sa.String(255)
BODY = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")


def create(table: str, *columns: sa.Column[Any]) -> sa.Table:
    # MariaDB's default collation would take "GPU01", "gpu01" and "gpu01 " for one name.
    options: dict[str, Any] = {
        f"{dialect}_{option}": value
        for dialect in ("mysql", "mariadb")
        for option, value in (
            ("engine", "InnoDB"),
            ("charset", "utf8mb4"),
            ("collate", "utf8mb4_nopad_bin"),
        )
    }
    return op.create_table(table, *columns, **options)


def upgrade() -> None:
    head = create(
        "head",
        sa.Column("ledger_id", sa.String(36), primary_key=True),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("oldest_usable_format", sa.Integer, nullable=False),
    )
    create(
        "changes",
        sa.Column("revision", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("kind", sa.String(32), nullable=False),
        sa.Column("body", BODY, nullable=False),
    )
    create(
        "policies",
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("applied_at", sa.Double, nullable=False),
        sa.Column("body", BODY, nullable=False),
    )
    for table in ("hosts", "contacts"):
        create(
            table,
            sa.Column("name", NAME, primary_key=True),
            sa.Column("body", BODY, nullable=False),
        )
    create(
        "abandoned",
        sa.Column("id", NAME, primary_key=True),
        sa.Column("noted_at", sa.Double, nullable=False),
    )
    create(
        "claims",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("instance_uuid", NAME, nullable=False),
        sa.Column("host", NAME, nullable=False),
        sa.Column("allocations", BODY, nullable=False),
        sa.Column("starts_at", sa.Double, nullable=False),
        sa.Column("ends_at", sa.Double),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("expires_at", sa.Double),
        sa.Column("aggregate", NAME, nullable=False),
        sa.Column("project_id", NAME),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("origin", BODY, nullable=False),
    )
    op.bulk_insert(
        head, [{"ledger_id": str(uuid.uuid4()), "revision": 0, "oldest_usable_format": 1}]
    )
