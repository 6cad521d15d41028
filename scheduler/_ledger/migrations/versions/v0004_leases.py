"""Keep leases and their events, and let a claim be inside a lease."""

import sqlalchemy as sa
from alembic import op

from scheduler._ledger.migrations.tables import BODY, NAME, add_column, add_index, create

revision = "0004"
down_revision = "0003"

ROW_NUMBER = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    add_column("claims", sa.Column("lease_id", NAME))
    add_column("claims", sa.Column("overstays_since", sa.BigInteger))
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
    op.bulk_insert(outbox, [{"sent": 0, "busy_until": 0}])
    # A worker of format 3 would give out what leases hold.
    op.execute("UPDATE head SET oldest_usable_format = 4")
