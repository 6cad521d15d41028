"""Create the ledger."""

import uuid

import sqlalchemy as sa
from alembic import op

from scheduler._ledger.migrations.tables import BODY, NAME, create

revision = "0001"
down_revision = None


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
