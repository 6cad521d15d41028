"""Count each project's history in bytes. Store shared texts once, and the policy as deltas."""

import sqlalchemy as sa
from alembic import op

from scheduler._ledger.migrations.tables import (
    BODY,
    NAME,
    ROW_NUMBER,
    add_column,
    add_index,
    create,
)

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    add_column("claims", sa.Column("shared", BODY))
    is_leased = sa.text("lease_id IS NOT NULL")
    op.create_index(
        "claims_by_lease",
        "claims",
        ["lease_id"],
        if_not_exists=True,
        sqlite_where=is_leased,
        postgresql_where=is_leased,
    )
    create(
        "shared_texts",
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("body", BODY, nullable=False),
    )
    create(
        "policy_deltas",
        sa.Column("number", ROW_NUMBER, primary_key=True, autoincrement=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("project_id", NAME),
        sa.Column("size", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("body", BODY, nullable=False),
    )
    add_index("policy_deltas_by_version", "policy_deltas", "version")
    create(
        "history_sizes",
        sa.Column("kind", sa.String(32), primary_key=True),
        sa.Column("project_id", NAME, primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("instances", sa.BigInteger, nullable=False),
        sa.Column("newest", sa.BigInteger, nullable=False),
    )
    add_column("leases", sa.Column("number", sa.BigInteger))
    add_index("leases_by_number", "leases", "number")
    for table in ("decisions", "events", "leases"):
        add_column(table, sa.Column("size", sa.BigInteger, nullable=False, server_default="0"))
    add_column("decisions", sa.Column("instances", sa.Integer, nullable=False, server_default="0"))
    for table in ("decisions", "events", "leases", "policy_deltas"):
        add_index(f"{table}_by_project", table, "project_id", "number")

    op.execute("UPDATE events SET size = 200 + length(body)")
    op.execute("UPDATE leases SET size = 200 + length(body)")
    op.execute("UPDATE leases SET number = 1 WHERE finished_at IS NOT NULL")
    of_choices = "FROM choices WHERE choices.number = decisions.number"
    op.execute(f"""
        UPDATE decisions SET
          size = 200 + length(body)
            + (SELECT coalesce(sum(120 + coalesce(length(choices.body), 0)), 0) {of_choices}),
          instances = (SELECT CASE count(choices.body) WHEN 0 THEN 1 ELSE count(*) END {of_choices})
    """)
    # Its entries have a new form, and every worker starts afresh.
    op.execute("DELETE FROM changes")
    # A worker of format 4 would lose the parts of a request that claims share.
    op.execute("UPDATE head SET oldest_usable_format = 5")
