"""The events of leases. Each is committed with the change that it tells of."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import sqlalchemy as sa
from pydantic_core import to_json

from scheduler._ledger.databases.connection import Connection, damaged
from scheduler._ledger.schema import events, outbox
from scheduler._ledger.tables.codec import Codec, bytes_in
from scheduler._ledger.tables.leases import SENT, Leases
from scheduler._ledger.tables.retention import ROW_BYTES, History, HistoryTable, Limit
from scheduler._model.lease import Event, Lease

#: A request and its warnings that are larger than this are stored only with their lease.
_COPIED_BYTES = 2000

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
_UNSENT_SIZE = sa.select(sa.func.sum(events.c.size)).where(
    events.c.number > SENT.scalar_subquery(),
    # So that no index but the numbers' is used: few events are unsent, and a project has many.
    sa.func.coalesce(events.c.project_id, sa.literal_column("''")) == sa.bindparam("project"),
)
_HISTORY = HistoryTable(
    events.c.number,
    events.c.happened_at,
    # The newest stays, so that no cursor is ever used twice.
    may_go=events.c.number < _NEWEST.correlate(None).scalar_subquery(),
    may_go_early=events.c.number <= SENT.scalar_subquery(),
)


class Events:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(self, new: Sequence[Event], leases: Iterable[Lease], limit: Limit) -> None:
        newest, by_id = self.newest(), {lease.id: lease for lease in leases}
        bodies = [_EVENT.encode(_slimmed(event, by_id[event.lease["id"]])) for event in new]
        rows = [
            {
                "number": number,
                "lease_id": event.lease["id"],
                "project_id": event.lease["project_id"],
                "happened_at": event.at,
                "body": body,
                "size": ROW_BYTES + bytes_in(body),
            }
            for number, (event, body) in enumerate(zip(new, bodies, strict=True), newest + 1)
        ]
        self._connection.write_each(_ADD, rows)
        if limit.is_due((newest, newest + len(rows)), sum(row["size"] for row in rows)):
            History(self._connection, _HISTORY).trim(limit)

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
        lease_of = functools.cache(Leases(self._connection).get)
        return {number: _whole(_EVENT.decode(body), lease_of) for number, body in rows}

    def unsent_size(self, project_id: str | None) -> int:
        return int(self._connection.scalar(_UNSENT_SIZE, {"project": project_id or ""}) or 0)

    def outbox(self) -> tuple[int, float]:
        """The last that was sent, and until when a worker is sending more."""
        if not (rows := self._connection.read(_OUTBOX)):
            raise damaged("the table outbox has no row")
        sent, busy_until = rows[0]
        return sent, busy_until

    def set_outbox(self, sent: int, busy_until: float) -> None:
        self._connection.write(_SET_OUTBOX, {"sent": sent, "busy_until": busy_until})

    def prune(self, before: float) -> None:
        History(self._connection, _HISTORY).prune(before)


def _slimmed(event: Event, lease: Lease) -> Event:
    """Only the request of a private aggregate ever changes, and that one is small."""
    view = event.lease
    if lease.private or len(to_json([view["request"], view["warnings"]])) <= _COPIED_BYTES:
        return event
    view = view | {"request": {"count": len(lease.members)}, "warnings": []}
    return replace(event, lease=view, request_of=lease.arrival)


def _whole(event: Event, lease_of: Callable[[str], Lease | None]) -> Event:
    """Its lease may have been deleted, and the id used again."""
    lease = None if event.request_of is None else lease_of(event.lease["id"])
    if not lease or lease.arrival != event.request_of:
        return event
    view = event.lease | {"request": lease.shown_request, "warnings": list(lease.warnings)}
    return replace(event, lease=view, request_of=None)
