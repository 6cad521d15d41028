"""Ledgers that earlier releases wrote, and a way to open one at the time at which it was left."""

import contextlib
import json
import sqlite3

import sqlalchemy as sa

from scheduler import Client
from scheduler._ledger.databases.database import Database
from scheduler._ledger.upgrade import upgrade
from scheduler._model.context import LOGIN
from tests.support.shapes import ROOT

KEPT = ROOT / "tests/ledger/kept"
RELEASES = [file.stem for file in sorted(KEPT.glob("*.jsonl"))]


class Witness(Client):
    """A client whose clock stands still, and which also does what only a worker does."""

    _seed = "kept"

    def __init__(self, ledger, now, **options):
        self.ledger, self.now, self._now = ledger, now, lambda: self.now
        nobody = {LOGIN: "operator@example"}
        super().__init__(connection=ledger, context=nobody, enable_new_hosts=False, **options)
        self.service = self._backend._service
        # A kept ledger is read as the original, and not as a restored backup.
        self.service._ledger.location = lambda afresh=False: "kept"

    def ask(self, call, arguments):
        return json.loads(json.dumps(getattr(self, call)(**arguments)))


def opened(name):
    database = sqlite3.connect(":memory:")
    database.executescript((KEPT / f"{name}.sql").read_text())
    return contextlib.closing(database)


def restore(name, url):
    """Puts a kept ledger in an empty database, in its own format, and returns that format."""
    with opened(name) as kept, contextlib.closing(Database(url)) as database:
        number = int(kept.execute("SELECT version_num FROM alembic_version").fetchone()[0])
        if database.is_sqlite:
            with contextlib.closing(sqlite3.connect(sa.make_url(url).database)) as file:
                kept.backup(file)
        else:
            upgrade(database, to=number)
            _copy_rows(kept, database)
    return number


def _copy_rows(kept, database):
    kept.row_factory, tables = sqlite3.Row, sa.MetaData()
    with database.connect(writing=True) as connection:
        tables.reflect(connection)
        for table in tables.tables.values():
            connection.execute(table.delete())
            if rows := list(map(dict, kept.execute(f"SELECT * FROM {table.name}"))):
                connection.execute(table.insert(), rows)
        connection.commit()
