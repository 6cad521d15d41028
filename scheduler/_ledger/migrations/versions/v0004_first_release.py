"""Create the ledger, as release 0.1.0 had it. Formats 1 to 3 were never released."""

import uuid

import sqlalchemy as sa
from alembic import op

from scheduler._ledger.migrations.tables import BODY, NAME, ROW_NUMBER, add_index, create

revision = "0004"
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
        sa.Column("author", NAME),
        sa.Column("summary", BODY),
        sa.Column("host_edits", BODY),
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
        sa.Column("move", sa.String(16)),
        sa.Column("whole", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("group_name", NAME),
        sa.Column("lease_id", NAME),
        sa.Column("overstays_since", sa.BigInteger),
    )
    create(
        "decisions",
        sa.Column("number", ROW_NUMBER, primary_key=True, autoincrement=False),
        sa.Column("request_id", NAME, nullable=False),
        sa.Column("call_name", sa.String(32), nullable=False),
        sa.Column("project_id", NAME),
        sa.Column("decided_at", sa.Double, nullable=False),
        sa.Column("body", BODY, nullable=False),
    )
    add_index("decisions_by_request", "decisions", "request_id")
    create(
        "choices",
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("instance_uuid", NAME, primary_key=True),
        sa.Column("body", BODY),
        sa.Column("ended_after", sa.BigInteger),
    )
    add_index("choices_by_instance", "choices", "instance_uuid")
    create(
        "workers",
        sa.Column("name", NAME, primary_key=True),
        sa.Column("seen_at", sa.Double, nullable=False),
        sa.Column("body", BODY, nullable=False),
    )
    create(
        "leases",
        sa.Column("id", NAME, primary_key=True),
        sa.Column("project_id", NAME),
        sa.Column("finished_at", sa.Double),
        sa.Column("body", BODY, nullable=False),
    )
    add_index("leases_by_finish", "leases", "finished_at")
    create(
        "events",
        sa.Column("number", ROW_NUMBER, primary_key=True, autoincrement=False),
        sa.Column("lease_id", NAME, nullable=False),
        sa.Column("project_id", NAME),
        sa.Column("happened_at", sa.Double, nullable=False),
        sa.Column("body", BODY, nullable=False),
    )
    add_index("events_by_lease", "events", "lease_id")
    outbox = create(
        "outbox",
        sa.Column("sent", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("busy_until", sa.Double, nullable=False),
    )
    # The rows come last. MariaDB commits at each change to a table, and an interrupted migration
    # is run again only if it has left every table empty.
    op.bulk_insert(outbox, [{"sent": 0, "busy_until": 0}])
    op.bulk_insert(
        head, [{"ledger_id": str(uuid.uuid4()), "revision": 0, "oldest_usable_format": 4}]
    )
