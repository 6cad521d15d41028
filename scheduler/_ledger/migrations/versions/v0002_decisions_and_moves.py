"""Record decisions, workers and the authors of policies. Let claims move, and hold whole hosts."""

import sqlalchemy as sa
from alembic import op

from scheduler._ledger.migrations.tables import BODY, NAME, add_column, add_index, create

revision = "0002"
down_revision = "0001"

ROW_NUMBER = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    add_column("policies", sa.Column("author", NAME))
    add_column("policies", sa.Column("summary", BODY))
    add_column("policies", sa.Column("host_edits", BODY))
    add_column("claims", sa.Column("move", sa.String(16)))
    add_column("claims", sa.Column("whole", sa.Boolean, nullable=False, server_default=sa.false()))
    add_column("claims", sa.Column("group_name", NAME))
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
    # A worker of format 1 would end one claim of a move, and leak the other.
    op.execute("UPDATE head SET oldest_usable_format = 2")
