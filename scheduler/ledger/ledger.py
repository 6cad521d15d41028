"""Opens a ledger, and hands out sessions on it."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from scheduler.errors import InvalidConfig
from scheduler.ledger.clock import Clock, database_time
from scheduler.ledger.database import Database
from scheduler.ledger.faults import Unusable
from scheduler.ledger.formats import stored_format, usable_head
from scheduler.ledger.schema import FORMAT
from scheduler.ledger.session import READ_HEAD, Bookmark, Session
from scheduler.ledger.upgrade import upgrade


class Ledger:
    def __init__(self, url: str) -> None:
        self._database = Database(url)
        self.name = self._database.name
        self.clock = Clock()
        self._read_head = READ_HEAD.add_columns(database_time(self._database.backend))
        self._lock_head = self._read_head.with_for_update()
        try:
            self.id = self._open()
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def session(self, locked: bool = False) -> Iterator[Session]:
        """A session. Only a locked one may write, and there is one of those at a time."""
        with self._database.connect(writing=locked) as connection:
            row = self._head(connection, locked)
            if row.ledger_id != self.id:
                raise Unusable("it was replaced by another ledger; restart to use that one")
            yield Session(connection, Bookmark(row.revision, row.mark))

    def close(self) -> None:
        self._database.close()

    def _open(self) -> str:
        with self._database.connect() as connection:
            found = stored_format(connection)
        if found < FORMAT:
            if not self._database.is_sqlite:
                state = f"has format {found}, not {FORMAT}" if found else "has no tables yet"
                raise InvalidConfig(
                    f"the ledger at {self.name} {state}: run 'scheduler db upgrade'"
                )
            upgrade(self._database)
        with self._database.connect() as connection:
            return str(self._head(connection, locked=False).ledger_id)

    def _head(self, connection: sa.Connection, locked: bool) -> Any:
        asked_at = time.monotonic()
        row = usable_head(connection.execute(self._lock_head if locked else self._read_head).all())
        self.clock.agree_with(row.now, asked_at, time.monotonic())
        return row
