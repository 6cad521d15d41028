"""The workers that have announced themselves lately."""

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection
from scheduler._ledger.schema import workers
from scheduler._ledger.tables.codec import Codec
from scheduler._model.workers import WorkerRecord

# One that died stays on show for this long.
_KEPT_S = 3600
_WORKER = Codec(WorkerRecord)

_IS_NAMED = workers.c.name == sa.bindparam("name")
_IS_OLD = workers.c.seen_at < sa.bindparam("since")
_MAKE_ROOM = workers.delete().where(_IS_NAMED | _IS_OLD)
_ADD = workers.insert()
_REMOVE = workers.delete().where(_IS_NAMED)
_ALL = sa.select(workers.c.body).where(~_IS_OLD).order_by(workers.c.name)


class Workers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def put(self, worker: WorkerRecord) -> None:
        self._connection.write(_MAKE_ROOM, {"name": worker.name, "since": worker.seen_at - _KEPT_S})
        row = {"name": worker.name, "seen_at": worker.seen_at, "body": _WORKER.encode(worker)}
        self._connection.write(_ADD, row)

    def remove(self, name: str) -> None:
        self._connection.write(_REMOVE, {"name": name})

    def all(self, now: float) -> list[WorkerRecord]:
        return list(map(_WORKER.decode, self._connection.column(_ALL, {"since": now - _KEPT_S})))
