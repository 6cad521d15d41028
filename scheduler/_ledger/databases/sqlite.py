"""A ledger in a SQLite file."""

import os
import re
import sqlite3

import sqlalchemy as sa
import tenacity

from scheduler._ledger.databases.connection import Connection, Row, Unusable, damaged

_IS_OURS_OR_EMPTY = """
    SELECT count(*) = 0 OR max(name = 'head' AND sql LIKE '%ledger_id%') FROM sqlite_master
"""
# These have the same code as a mistake of ours, which a restore would only make worse.
_SIGNS_OF_DAMAGE = re.compile("no such (table|column)|has no column|unsupported file format")
_ADVICE = {
    sqlite3.SQLITE_BUSY: "another process holds it; if that one is frozen, kill it",
    sqlite3.SQLITE_CANTOPEN: "its folder must exist, have room, and let this user write to it",
    sqlite3.SQLITE_FULL: "make room on its disk, and try again",
    # A disk that is full, or a quota that is used up, may also show as this.
    sqlite3.SQLITE_IOERR: "see that its disk is sound and has room, and try again",
    sqlite3.SQLITE_NOTADB: "it was left as it is; name another file, or restore a backup",
    sqlite3.SQLITE_READONLY: "let this user write to it, its -wal and -shm files and its folder, "
    "and restart",
}


class SQLiteConnection(Connection):
    backend = "sqlite"
    _BEGIN = sa.text("BEGIN IMMEDIATE")
    # SQLite's own ways to copy change the schema's version, also onto the same inode.
    _LOCATION = sa.text(
        "SELECT file, schema_version FROM pragma_database_list, pragma_schema_version "
        "WHERE name = 'main'"
    )

    def location(self) -> Row:
        # Not the path: containers may each have their own for one file.
        path, schema_version = super().location()
        return _inode(path), schema_version

    def roll_back(self) -> None:
        # After some errors SQLite has done so itself, and would refuse the statement.
        self._driver.rollback()


class SQLite:
    def __init__(self, url: sa.URL, lock_wait_s: float) -> None:
        # One connection, which an in-memory database needs. The service's lock guards it.
        arguments = {"timeout": lock_wait_s, "check_same_thread": False, "isolation_level": None}
        self.engine = sa.create_engine(url, connect_args=arguments, poolclass=sa.StaticPool)
        self._inodes: dict[str, int | None] = {}
        # Turning WAL on ignores the busy timeout, so it fails when two create the file at once.
        persistently = tenacity.retry(
            retry=tenacity.retry_if_exception_message(match="database is locked"),
            wait=tenacity.wait_random(0.01, 0.1),
            stop=tenacity.stop_after_delay(lock_wait_s),
            reraise=True,
        )
        sa.event.listen(self.engine, "connect", persistently(self._prepare))

    def check_files(self) -> None:
        """SQLite itself would go on committing to a file that nobody else can see."""
        for path, inode in self._inodes.items():
            if _inode(path) != inode:
                # The -wal file that is left behind would corrupt another file of the same name.
                is_side_file = path.endswith(("-wal", "-shm"))
                then = "start them again" if is_side_file else "restore a backup under a new name"
                raise Unusable(
                    f"{path} was deleted or replaced while in use; "
                    f"stop all that use the ledger, and then {then}"
                )

    def _prepare(self, connection: sqlite3.Connection, _: object) -> None:
        try:
            # The mode is written into the file, which may be another program's.
            if connection.execute(_IS_OURS_OR_EMPTY).fetchone()[0]:
                connection.execute("PRAGMA journal_mode = WAL")
        except UnicodeDecodeError:
            raise damaged("its schema is not text") from None
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA schema_version").fetchone()  # a first read creates the -wal file
        path = connection.execute("PRAGMA database_list").fetchone()[2]
        files = [path, f"{path}-wal", f"{path}-shm"] if path else []
        self._inodes = {file: inode for file in files if (inode := _inode(file))}


def explained(problem: sqlite3.Error, cause: str) -> str:
    """The cause, and what to do about it."""
    # Python raises one with no code for text that is not UTF-8, and quotes all of that.
    code = getattr(problem, "sqlite_errorcode", None)
    if code is None and isinstance(problem, sqlite3.OperationalError):
        return str(damaged(cause.partition(" with text")[0]))
    family = (code or 0) & 0xFF
    if family == sqlite3.SQLITE_CORRUPT or _SIGNS_OF_DAMAGE.search(cause):
        return str(damaged(cause))
    return f"{cause}; {_ADVICE[family]}" if family in _ADVICE else cause


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino  # noqa: PTH116, since every call comes here
    except OSError:
        return None
