"""The workers that have announced themselves lately."""

import sqlalchemy as sa

from scheduler.ledger.codec import Codec
from scheduler.ledger.schema import workers
from scheduler.model.workers import WorkerRecord

# One that died stays on show for this long.
_KEPT_S = 3600
_WORKER = Codec(WorkerRecord)


class Workers:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def put(self, worker: WorkerRecord) -> None:
        is_old = workers.c.seen_at < worker.seen_at - _KEPT_S
        self._connection.execute(workers.delete().where(is_old | (workers.c.name == worker.name)))
        row = {"name": worker.name, "seen_at": worker.seen_at, "body": _WORKER.encode(worker)}
        self._connection.execute(workers.insert(), row)

    def remove(self, name: str) -> None:
        self._connection.execute(workers.delete().where(workers.c.name == name))

    def all(self, now: float) -> list[WorkerRecord]:
        query = sa.select(workers.c.body).where(workers.c.seen_at >= now - _KEPT_S)
        return list(map(_WORKER.decode, self._connection.scalars(query.order_by(workers.c.name))))
