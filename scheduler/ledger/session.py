"""Reads and writes the ledger's rows."""

import dataclasses
import itertools
import json
import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from scheduler.ledger import schema
from scheduler.ledger.codec import Codec
from scheduler.ledger.decisions import Decisions
from scheduler.ledger.events import Events
from scheduler.ledger.leases import LEASE, Leases
from scheduler.ledger.policies import POLICY, Policies
from scheduler.ledger.workers import Workers
from scheduler.model.amounts import Allocations
from scheduler.model.claim import Claim
from scheduler.model.contact import Contact
from scheduler.model.records import Changes, HostRecord
from scheduler.model.settings import Settings

#: A worker that is further behind than this reads the whole ledger again.
REVISIONS_KEPT = 10_000
_PRUNE_EVERY = 100
_KEYS_IN_A_STATEMENT = 500
_ABANDONED_KEPT_S = 7 * 86_400

_CLAIM = Codec(Claim)
_ALLOCATIONS: Codec[Allocations] = Codec(Allocations, "allocation")
#: The kinds of entry in the change log, which are fields of `Changes`.
_LOGGED: dict[str, Codec[Any]] = {
    "hosts": Codec(HostRecord),
    "claimed": _CLAIM,
    "amended": _CLAIM,
    "activated": Codec(str),
    "ended": Codec(str),
    "removed": Codec(str),
    "leases": LEASE,
}
_CONTACT = Codec(Contact)
_CLAIM_FIELDS = [field.name for field in dataclasses.fields(Claim)]

_LOG = schema.changes.c
#: Each revision also logs a random mark, which tells it from one that a restore has undone.
_MARK = "mark"
_IS_MARK = (_LOG.position == 0) & (_LOG.kind == _MARK)
_MARK_OF = sa.select(_LOG.body).where(_LOG.revision == sa.bindparam("seen"), _IS_MARK)
_TAIL = (
    sa.select(_LOG.revision, _LOG.kind, _LOG.body)
    .where(_LOG.revision >= sa.bindparam("seen"), (_LOG.revision > sa.bindparam("seen")) | _IS_MARK)
    .order_by(_LOG.revision, _LOG.position)
)
#: The head row, and the mark of its revision.
READ_HEAD = sa.select(
    schema.head,
    sa.select(_LOG.body)
    .where(_LOG.revision == schema.head.c.revision, _IS_MARK)
    .scalar_subquery()
    .label("mark"),
)
_ABANDONED = sa.select(schema.abandoned.c.id).where(
    schema.abandoned.c.id.in_(sa.bindparam("ids", expanding=True))
)
_ADD_CLAIM = schema.claims.insert()
_ADD_CHANGE = schema.changes.insert()
_SET_HEAD = schema.head.update()


class Bookmark(NamedTuple):
    """A place in the ledger's history. After a restore, revisions' numbers are used again."""

    revision: int
    #: None for revision 0, and for one that was written without a mark.
    mark: str | None


class Session:
    def __init__(self, connection: sa.Connection, head: Bookmark) -> None:
        self._connection = connection
        #: The newest that this session has read or written.
        self.head = head
        self.policies = Policies(connection)
        self.workers = Workers(connection)
        self.leases = Leases(connection)
        self.events = Events(connection)

    @property
    def revision(self) -> int:
        return self.head.revision

    def decisions(self, settings: Settings, now: float) -> Decisions:
        return Decisions(self._connection, settings, now)

    def since(self, seen: Bookmark | None) -> list[Changes]:
        """What leads from `seen` to `head`. It begins with a snapshot if the log lacks `seen`."""
        if seen == self.head:
            return []
        if seen and (tail := self._tail(seen)):
            return tail
        # A writer that waited for the lock may have read the head without its mark.
        mark = self._connection.scalar(_MARK_OF, {"seen": self.revision})
        self.head = Bookmark(self.revision, mark)
        # Other writers may go on while the tables are read. Replaying them afterwards is harmless.
        return [self._snapshot(), *self._tail(self.head)]

    def contacts(self, hosts: Collection[str]) -> Iterator[Contact]:
        table = schema.contacts
        for names in _batches(hosts):
            found = self._connection.scalars(sa.select(table.c.body).where(table.c.name.in_(names)))
            yield from [_CONTACT.decode(body) for body in found]

    def abandoned_among(self, tries: Collection[str]) -> set[str]:
        return set(self._connection.scalars(_ABANDONED, {"ids": list(tries)})) if tries else set()

    def abandon(self, tries: Collection[str], now: float) -> None:
        table = schema.abandoned
        if new := set(tries) - self.abandoned_among(tries):
            self._connection.execute(table.insert(), [{"id": key, "noted_at": now} for key in new])
            old = table.c.noted_at < now - _ABANDONED_KEPT_S
            self._connection.execute(table.delete().where(old))

    def commit(self, changes: Changes, contacts: Collection[Contact], now: float) -> None:
        self._replace(schema.contacts, {c.host: _CONTACT.encode(c) for c in contacts})
        if changes:
            self._write(changes, now)
        self._connection.commit()

    def _write(self, changes: Changes, now: float) -> None:
        execute, claims = self._connection.execute, schema.claims
        log: list[tuple[str, str]] = []
        if policy := changes.policy:
            log.append(("policy", POLICY.encode(policy)))
            self.policies.add(changes, log[0][1], now)
        for kind, codec in _LOGGED.items():
            log += [(kind, codec.encode(item)) for item in getattr(changes, kind)]

        bodies = (body for kind, body in log if kind == "hosts")
        self._replace(schema.hosts, {record.name: next(bodies) for record in changes.hosts})
        for table in (schema.hosts, schema.contacts) if changes.removed else ():
            self._delete(table.c.name, changes.removed)

        self._delete(claims.c.id, [*changes.ended, *(claim.id for claim in changes.amended)])
        if rows := [_claim_row(claim) for claim in (*changes.claimed, *changes.amended)]:
            execute(_ADD_CLAIM, rows)
        for ids in _batches(changes.activated):
            execute(
                claims.update().where(claims.c.id.in_(ids)).values(state="active", expires_at=None)
            )
        if changes.leases:
            bodies = (body for kind, body in log if kind == "leases")
            self.leases.put(zip(changes.leases, bodies, strict=True), now)
        if changes.events:
            self.events.add(changes.events)
        self._log(changes.revision, log)

    def _log(self, revision: int, entries: list[tuple[str, str]]) -> None:
        self.head = Bookmark(revision, mark := secrets.token_hex(8))
        rows = [
            {"revision": revision, "position": position, "kind": kind, "body": body}
            for position, (kind, body) in enumerate([(_MARK, mark), *entries])
        ]
        self._connection.execute(_ADD_CHANGE, rows)
        self._connection.execute(_SET_HEAD, {"revision": revision})
        if revision % _PRUNE_EVERY == 0:
            old = schema.changes.c.revision <= revision - REVISIONS_KEPT
            self._connection.execute(schema.changes.delete().where(old))

    def _replace(self, table: sa.Table, bodies: dict[str, str]) -> None:
        self._delete(table.c.name, bodies)
        for names in _batches(bodies):
            rows = [{"name": name, "body": bodies[name]} for name in names]
            self._connection.execute(table.insert(), rows)

    def _delete(self, key: sa.Column[Any], values: Iterable[str]) -> None:
        for batch in _batches(values):
            self._connection.execute(key.table.delete().where(key.in_(batch)))

    def _tail(self, seen: Bookmark) -> list[Changes]:
        """The revisions after `seen`, or none unless the log goes on from that very one."""
        revisions: dict[int, Changes] = {}
        marks: dict[int, str] = {}
        rows = self._connection.execute(_TAIL, {"seen": seen.revision}).all()
        for revision, kind, body in rows:
            changes = revisions.setdefault(revision, Changes(revision))
            if kind == _MARK:
                marks[revision] = body
            elif kind == "policy":
                changes.policy = POLICY.decode(body)
            elif kind in _LOGGED:  # a later release may log more kinds
                getattr(changes, kind).append(_LOGGED[kind].decode(body))
        is_whole = {seen.revision + 1, self.revision} <= revisions.keys() | {seen.revision}
        if marks.get(seen.revision) != seen.mark or not is_whole:
            return []
        newest = max(revisions)
        self.head = Bookmark(newest, marks.get(newest))
        return [changes for changes in revisions.values() if changes.revision > seen.revision]

    def _snapshot(self) -> Changes:
        connection = self._connection
        # Claims first, so that each one's host is among those read after, unless it was deleted.
        claims = connection.execute(sa.select(schema.claims).order_by("revision")).all()
        leases = self.leases.live()
        hosts = connection.scalars(sa.select(schema.hosts.c.body)).all()
        return Changes(
            self.revision,
            is_snapshot=True,
            policy=self.policies.as_of(None),
            hosts=[_LOGGED["hosts"].decode(body) for body in hosts],
            claimed=list(map(_claim_of, claims)),
            leases=leases,
        )


def _claim_of(row: sa.Row[Any]) -> Claim:
    allocations = _ALLOCATIONS.decode(row.allocations)
    return _CLAIM.from_columns(row._asdict() | {"allocations": allocations})


def _claim_row(claim: Claim) -> dict[str, Any]:
    row = {name: getattr(claim, name) for name in _CLAIM_FIELDS}
    return row | {"allocations": json.dumps(claim.allocations)}


def _batches(keys: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(keys)
    while batch := list(itertools.islice(remaining, _KEYS_IN_A_STATEMENT)):
        yield batch
