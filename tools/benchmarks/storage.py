"""What a SQLite ledger holds, read past the service."""

import contextlib
import sqlite3
from collections.abc import Iterator

_TABLES = ("claims", "changes", "decisions", "choices")


def row_counts(ledger: str) -> dict[str, int]:
    with _opened(ledger) as database:
        return {t: database.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for t in _TABLES}


def file_size(ledger: str) -> int:
    """In bytes, once its write-ahead log is folded in."""
    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    with _opened(ledger) as database:
        return database.execute(query).fetchone()[0]


def claims_size(ledger: str) -> int:
    """The bytes of the claims' table and its indexes, which is what stays after pruning."""
    query = "SELECT sum(pgsize) FROM dbstat JOIN sqlite_schema USING (name) WHERE tbl_name='claims'"
    with _opened(ledger) as database:
        return database.execute(query).fetchone()[0]


@contextlib.contextmanager
def _opened(ledger: str) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(ledger.removeprefix("sqlite:///"))) as database:
        yield database
