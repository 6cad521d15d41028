"""The events of leases. Each is committed with the change that it tells of."""

from collections.abc import Sequence

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection
from scheduler._ledger.faults import damaged
from scheduler._ledger.schema import events, outbox
from scheduler._ledger.tables.codec import Codec
from scheduler._model.lease import Event

_EVENT = Codec(Event)
_NEWEST = sa.select(sa.func.coalesce(sa.func.max(events.c.number), 0))
_AFTER = (
    sa.select(events.c.number, events.c.body)
    .where(events.c.number > sa.bindparam("cursor"))
    .order_by(events.c.number)
    .limit(sa.bindparam("most"))
)
_ADD = events.insert()
_OUTBOX = sa.select(outbox)
_SET_OUTBOX = outbox.update()
_FIRST_SINCE = (
    sa.select(events.c.number)
    .where(events.c.happened_at >= sa.bindparam("since"))
    .order_by(events.c.number)
    .limit(1)
)
_PRUNE = events.delete().where(events.c.number < sa.bindparam("first_kept"))


class Events:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(self, new: Sequence[Event]) -> None:
        rows = [
            {
                "number": number,
                "lease_id": event.lease["id"],
                "project_id": event.lease["project_id"],
                "happened_at": event.at,
                "body": _EVENT.encode(event),
            }
            for number, event in enumerate(new, self.newest() + 1)
        ]
        self._connection.write_each(_ADD, rows)

    def newest(self) -> int:
        return int(self._connection.scalar(_NEWEST) or 0)

    def after(
        self, cursor: int, limit: int, lease_id: str | None = None, project_id: str | None = None
    ) -> dict[int, Event]:
        query = _AFTER
        for column, value in ((events.c.lease_id, lease_id), (events.c.project_id, project_id)):
            if value is not None:
                query = query.where(column == value)
        rows = self._connection.read(query, {"cursor": cursor, "most": limit})
        return {number: _EVENT.decode(body) for number, body in rows}

    def outbox(self) -> tuple[int, float]:
        """The last that was sent, and until when a worker is sending more."""
        if not (rows := self._connection.read(_OUTBOX)):
            raise damaged("the table outbox has no row")
        sent, busy_until = rows[0]
        return sent, busy_until

    def set_outbox(self, sent: int, busy_until: float) -> None:
        self._connection.write(_SET_OUTBOX, {"sent": sent, "busy_until": busy_until})

    def prune(self, before: float) -> None:
        # The newest stays, so that no cursor is ever used twice.
        first_kept = self._connection.scalar(_FIRST_SINCE, {"since": before}) or self.newest()
        self._connection.write(_PRUNE, {"first_kept": first_kept})
