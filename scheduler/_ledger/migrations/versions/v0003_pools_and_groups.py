"""Let claims draw on shared pools, and groups have any policy. No table changes."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # A worker of format 2 would take a pool for a host, and give out what is claimed on it.
    op.execute("UPDATE head SET oldest_usable_format = 3")
