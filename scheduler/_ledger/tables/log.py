"""The change log: recent revisions in full, from which a worker catches up."""

import secrets
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection, Query
from scheduler._ledger.schema import changes, head
from scheduler._ledger.tables.claims import CLAIM
from scheduler._ledger.tables.codec import Codec
from scheduler._ledger.tables.leases import LEASE
from scheduler._ledger.tables.policies import POLICY
from scheduler._model.records import Changes, HostRecord

#: A worker that is further behind than this reads the whole ledger again.
REVISIONS_KEPT = 10_000
_PRUNE_EVERY = 10

HOST = Codec(HostRecord)
_TEXT = Codec(str)
#: The kinds of entry that are lists in `Changes`.
LISTS: dict[str, Codec[Any]] = {
    "hosts": HOST,
    "claimed": CLAIM,
    "amended": CLAIM,
    "activated": _TEXT,
    "ended": _TEXT,
    "removed": _TEXT,
    "leases": LEASE,
}
#: Each revision also logs a random mark, which tells it from one that a restore has undone.
_MARK = "mark"

_LOG, _SEEN = changes.c, sa.bindparam("seen", type_=sa.BigInteger)
_IS_MARK = (_LOG.position == sa.literal_column("0")) & (_LOG.kind == sa.literal_column("'mark'"))
_MARK_OF = sa.select(_LOG.body).where(_LOG.revision == _SEEN, _IS_MARK)
_TAIL = (
    sa.select(_LOG.revision, _LOG.kind, _LOG.body)
    .where(_LOG.revision >= _SEEN, (_LOG.revision > _SEEN) | _IS_MARK)
    .order_by(_LOG.revision, _LOG.position)
)
#: The head row, and the mark of its revision.
READ_HEAD = sa.select(
    head, sa.select(_LOG.body).where(_LOG.revision == head.c.revision, _IS_MARK).scalar_subquery()
)
_ADD = changes.insert()
_SET_HEAD = head.update().values(revision=sa.bindparam("newest"))
_PRUNE = changes.delete().where(_LOG.revision <= sa.bindparam("last"))

#: The bodies of a revision's entries, by kind.
Entries = dict[str, list[str]]


class Bookmark(NamedTuple):
    """A place in the ledger's history. After a restore, revisions' numbers are used again."""

    revision: int
    #: None for revision 0, and for one that was written without a mark.
    mark: str | None


def entries_of(revision: Changes) -> Entries:
    entries = {"policy": [POLICY.encode(revision.policy)]} if revision.policy else {}
    for kind, codec in LISTS.items():
        if items := getattr(revision, kind):
            entries[kind] = list(map(codec.encode, items))
    return entries


def tail_after(seen: Bookmark) -> Query:
    return _TAIL, {"seen": seen.revision}


class Log:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def bookmark(self, revision: int) -> Bookmark:
        return Bookmark(revision, self._connection.scalar(_MARK_OF, {"seen": revision}))

    def append(self, revision: int, entries: Entries) -> Bookmark:
        """Make it the head."""
        mark = secrets.token_hex(8)
        flat = [(_MARK, mark), *((kind, body) for kind in entries for body in entries[kind])]
        rows = [
            {"revision": revision, "position": position, "kind": kind, "body": body}
            for position, (kind, body) in enumerate(flat)
        ]
        self._connection.write_each(_ADD, rows)
        self._connection.write(_SET_HEAD, {"newest": revision})
        if revision % _PRUNE_EVERY == 0 and revision > REVISIONS_KEPT:
            self._connection.write(_PRUNE, {"last": revision - REVISIONS_KEPT})
        return Bookmark(revision, mark)

    def after(self, seen: Bookmark, at_least: int) -> tuple[list[Changes], Bookmark] | None:
        """The later revisions and their end, if the log leads from that very one to `at_least`."""
        revisions: dict[int, Changes] = {}
        marks: dict[int, str] = {}
        for number, kind, body in self._connection.read(*tail_after(seen)):
            if number > seen.revision and number not in revisions:
                revisions[number] = Changes(number)
            if kind == _MARK:
                marks[number] = body
            elif kind == "policy":
                revisions[number].policy = POLICY.decode(body)
            elif kind in LISTS:  # a later release may log more kinds
                getattr(revisions[number], kind).append(LISTS[kind].decode(body))
        is_whole = {seen.revision + 1, at_least} <= revisions.keys() | {seen.revision}
        if marks.get(seen.revision) != seen.mark or not is_whole:
            return None
        newest = max(revisions)
        return list(revisions.values()), Bookmark(newest, marks.get(newest))
