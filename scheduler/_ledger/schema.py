"""The tables, as the newest migration leaves them. Times are Unix seconds; bodies are JSON."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

#: The newest migration that this release knows.
FORMAT = 4

metadata = sa.MetaData()

_NAME = sa.String(255)
_BODY = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")


def _column(name: str, kind: Any, nullable: bool = False) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=nullable)


def _key(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


#: One row. Locking it locks out all other writers, and so orders the change log.
head = sa.Table(
    "head",
    metadata,
    _key("ledger_id", sa.String(36)),
    _column("revision", sa.BigInteger),
    # A later migration that only adds leaves this alone, so that older workers keep serving.
    _column("oldest_usable_format", sa.Integer),
)

#: Recent changes in full, so that a worker catches up with one query.
changes = sa.Table(
    "changes",
    metadata,
    _key("revision", sa.BigInteger),
    _key("position", sa.Integer),
    _column("kind", sa.String(32)),
    _column("body", _BODY),
)

policies = sa.Table(
    "policies",
    metadata,
    _key("version", sa.Integer),
    _column("applied_at", sa.Double),
    _column("body", _BODY),
    _column("author", _NAME, nullable=True),
    _column("summary", _BODY, nullable=True),
    _column("host_edits", _BODY, nullable=True),
)

hosts = sa.Table("hosts", metadata, _key("name", _NAME), _column("body", _BODY))

#: Rewritten as hosts are heard, which would swamp the change log, so it is read when needed.
contacts = sa.Table("contacts", metadata, _key("name", _NAME), _column("body", _BODY))

#: Sends that their callers gave up on. One that is still inside a stalled worker may not commit.
abandoned = sa.Table("abandoned", metadata, _key("id", _NAME), _column("noted_at", sa.Double))

#: The claims of instances. Amounts in `allocations` are thousandths.
claims = sa.Table(
    "claims",
    metadata,
    _key("id", sa.String(36)),
    _column("instance_uuid", _NAME),
    _column("host", _NAME),
    _column("allocations", _BODY),
    _column("starts_at", sa.Double),
    _column("ends_at", sa.Double, nullable=True),
    _column("state", sa.String(16)),
    _column("expires_at", sa.Double, nullable=True),
    _column("aggregate", _NAME),
    _column("project_id", _NAME, nullable=True),
    _column("revision", sa.BigInteger),
    _column("origin", _BODY),
    _column("move", sa.String(16), nullable=True),
    sa.Column("whole", sa.Boolean, nullable=False, server_default=sa.false()),
    _column("group_name", _NAME, nullable=True),
    _column("lease_id", _NAME, nullable=True),
    _column("overstays_since", sa.BigInteger, nullable=True),
)

#: A lease's holds are in its body, so that it changes all at once.
leases = sa.Table(
    "leases",
    metadata,
    _key("id", _NAME),
    _column("project_id", _NAME, nullable=True),
    _column("finished_at", sa.Double, nullable=True),
    _column("body", _BODY),
    sa.Index("leases_by_finish", "finished_at"),
)

#: Numbered in the order of their commits, with no gaps.
events = sa.Table(
    "events",
    metadata,
    _key("number", sa.BigInteger().with_variant(sa.Integer, "sqlite")),
    _column("lease_id", _NAME),
    _column("project_id", _NAME, nullable=True),
    _column("happened_at", sa.Double),
    _column("body", _BODY),
    sa.Index("events_by_lease", "lease_id"),
)

#: One row: the last event that the broker has taken, and until when a worker is sending more.
outbox = sa.Table("outbox", metadata, _key("sent", sa.BigInteger), _column("busy_until", sa.Double))

#: `number` rises by each decision's size, which is what bounds the record.
decisions = sa.Table(
    "decisions",
    metadata,
    # To SQLite only an INTEGER key needs no index of its own, and each index slows every commit.
    _key("number", sa.BigInteger().with_variant(sa.Integer, "sqlite")),
    _column("request_id", _NAME),
    _column("call_name", sa.String(32)),
    _column("project_id", _NAME, nullable=True),
    _column("decided_at", sa.Double),
    _column("body", _BODY),
    sa.Index("decisions_by_request", "request_id"),
)

#: A row for each instance of a decision. One that was refused has no body.
choices = sa.Table(
    "choices",
    metadata,
    _key("number", sa.BigInteger),
    _key("instance_uuid", _NAME),
    _column("body", _BODY, nullable=True),
    # The newest decision's number when the instance's last claim ended.
    _column("ended_after", sa.BigInteger, nullable=True),
    sa.Index("choices_by_instance", "instance_uuid"),
)

workers = sa.Table(
    "workers", metadata, _key("name", _NAME), _column("seen_at", sa.Double), _column("body", _BODY)
)
