"""Every version of the policy."""

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection
from scheduler._ledger.schema import policies
from scheduler._ledger.tables.codec import Codec
from scheduler._model.history import Authorship, HostEdits, combined
from scheduler._model.policy import Policy
from scheduler._model.records import Changes

POLICY = Codec(Policy)
_HOST_EDITS = Codec(HostEdits, "edit of hosts")
_ADD = policies.insert()


class Policies:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(self, changes: Changes, body: str, now: float) -> None:
        assert changes.policy and changes.authorship
        row = {
            "version": changes.policy.version,
            "applied_at": now,
            "body": body,
            "author": changes.authorship.author,
            "summary": changes.authorship.summary,
            "host_edits": _HOST_EDITS.encode(changes.host_edits),
        }
        self._connection.write(_ADD, row)

    def host_edits(self, old: int, new: int) -> HostEdits:
        """How the entries under `hosts:` differ between two versions, either way round."""
        if old > new:
            return {name: (b, a) for name, (a, b) in self.host_edits(new, old).items()}
        version = policies.c.version
        query = sa.select(policies.c.host_edits).where(version > old, version <= new)
        bodies = self._connection.column(query.order_by(version))
        return combined(_HOST_EDITS.decode(body) for body in bodies if body)

    def as_of(self, version: int | None) -> Policy | None:
        """That version, or the newest. There is none before the first edit."""
        query = sa.select(policies.c.body).order_by(policies.c.version.desc()).limit(1)
        if version is not None:
            query = query.where(policies.c.version == version)
        body = self._connection.scalar(query)
        return None if body is None else POLICY.decode(body)

    def history(self, limit: int | None) -> list[tuple[int, float, Authorship]]:
        """Each version's number, time and authorship, newest first."""
        c = policies.c
        query = sa.select(c.version, c.applied_at, c.author, c.summary).order_by(c.version.desc())
        rows = self._connection.read(query.limit(limit))
        return [(version, at, Authorship(author, summary)) for version, at, author, summary in rows]
