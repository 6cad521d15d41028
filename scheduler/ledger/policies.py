"""Every version of the policy."""

import sqlalchemy as sa

from scheduler.ledger.codec import Codec
from scheduler.ledger.schema import policies
from scheduler.model.history import Authorship
from scheduler.model.policy import Policy

POLICY = Codec(Policy)


class Policies:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def add(self, version: int, body: str, authorship: Authorship | None, now: float) -> None:
        row = {"version": version, "applied_at": now, "body": body}
        if authorship:
            row |= {"author": authorship.author, "summary": authorship.summary}
        self._connection.execute(policies.insert(), row)

    def as_of(self, version: int | None) -> Policy | None:
        """That version, or the newest. There is none before the first edit."""
        query = sa.select(policies.c.body).order_by(policies.c.version.desc()).limit(1)
        if version is not None:
            query = query.where(policies.c.version == version)
        body = self._connection.scalar(query)
        return POLICY.decode(body) if body else None

    def history(self, limit: int | None) -> list[tuple[int, float, Authorship]]:
        """Each version's number, time and authorship, newest first."""
        c = policies.c
        query = sa.select(c.version, c.applied_at, c.author, c.summary).order_by(c.version.desc())
        rows = self._connection.execute(query.limit(limit))
        return [(row.version, row.applied_at, Authorship(row.author, row.summary)) for row in rows]
