"""Reads and writes the ledger's rows."""

import dataclasses
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from scheduler.ledger import schema
from scheduler.model.claim import Claim
from scheduler.model.contact import Contact
from scheduler.model.policy import Policy
from scheduler.model.records import Changes, HostRecord

#: A worker that is further behind than this reads the whole ledger again.
REVISIONS_KEPT = 10_000
_PRUNE_EVERY = 100
_KEYS_IN_A_STATEMENT = 500
_ABANDONED_KEPT_S = 7 * 86_400

#: The fields of `Changes`, which are the kinds of entry in the change log, and the contacts.
_CODECS: dict[str, TypeAdapter[Any]] = {
    "policy": TypeAdapter(Policy),
    "hosts": TypeAdapter(HostRecord),
    "claimed": TypeAdapter(Claim),
    "activated": TypeAdapter(str),
    "ended": TypeAdapter(str),
    "contacts": TypeAdapter(Contact),
}
_CLAIM_FIELDS = [field.name for field in dataclasses.fields(Claim)]

_TAIL = (
    sa.select(schema.changes.c.revision, schema.changes.c.kind, schema.changes.c.body)
    .where(schema.changes.c.revision > sa.bindparam("seen"))
    .order_by(schema.changes.c.revision, schema.changes.c.position)
)
_ABANDONED = sa.select(schema.abandoned.c.id).where(
    schema.abandoned.c.id.in_(sa.bindparam("ids", expanding=True))
)
_ADD_CLAIM = schema.claims.insert()
_ADD_CHANGE = schema.changes.insert()
_SET_HEAD = schema.head.update()


class Session:
    def __init__(self, connection: sa.Connection, revision: int) -> None:
        self._connection = connection
        #: The ledger's revision when the session began.
        self.revision = revision

    def since(self, seen: int | None) -> list[Changes]:
        """What happened after revision `seen`, from a snapshot if the log does not go that far."""
        if seen == self.revision:
            return []
        if seen is not None:
            tail = self._tail(seen)
            if tail and tail[0].revision == seen + 1:
                return tail
        # Other writers may go on while the tables are read. Replaying them afterwards is harmless.
        return [self._snapshot(), *self._tail(self.revision)]

    def contacts(self, hosts: Collection[str]) -> Iterator[Contact]:
        table = schema.contacts
        for names in _batches(hosts):
            found = self._connection.scalars(sa.select(table.c.body).where(table.c.name.in_(names)))
            yield from [_decode("contacts", body) for body in found]

    def abandoned_among(self, tries: Collection[str]) -> set[str]:
        return set(self._connection.scalars(_ABANDONED, {"ids": list(tries)})) if tries else set()

    def abandon(self, tries: Collection[str], now: float) -> None:
        table = schema.abandoned
        if new := set(tries) - self.abandoned_among(tries):
            self._connection.execute(table.insert(), [{"id": key, "noted_at": now} for key in new])
            old = table.c.noted_at < now - _ABANDONED_KEPT_S
            self._connection.execute(table.delete().where(old))

    def commit(self, changes: Changes, contacts: Collection[Contact], now: float) -> None:
        self._replace(schema.contacts, {c.host: _encode("contacts", c) for c in contacts})
        if changes:
            self._write(changes, now)
        self._connection.commit()

    def _write(self, changes: Changes, now: float) -> None:
        execute, claims = self._connection.execute, schema.claims
        log: list[tuple[str, str]] = []
        if policy := changes.policy:
            body = _encode("policy", policy)
            execute(
                schema.policies.insert().values(version=policy.version, applied_at=now, body=body)
            )
            log.append(("policy", body))

        hosts = {record.name: _encode("hosts", record) for record in changes.hosts}
        self._replace(schema.hosts, hosts)
        log += [("hosts", body) for body in hosts.values()]

        if changes.claimed:
            execute(_ADD_CLAIM, [_claim_row(claim) for claim in changes.claimed])
        for ids in _batches(changes.activated):
            execute(
                claims.update().where(claims.c.id.in_(ids)).values(state="active", expires_at=None)
            )
        for ids in _batches(changes.ended):
            execute(claims.delete().where(claims.c.id.in_(ids)))
        for kind in ("claimed", "activated", "ended"):
            log += [(kind, _encode(kind, item)) for item in getattr(changes, kind)]
        self._log(changes.revision, log)

    def _log(self, revision: int, entries: list[tuple[str, str]]) -> None:
        rows = [
            {"revision": revision, "position": position, "kind": kind, "body": body}
            for position, (kind, body) in enumerate(entries)
        ]
        self._connection.execute(_ADD_CHANGE, rows)
        self._connection.execute(_SET_HEAD, {"revision": revision})
        if revision % _PRUNE_EVERY == 0:
            old = schema.changes.c.revision <= revision - REVISIONS_KEPT
            self._connection.execute(schema.changes.delete().where(old))

    def _replace(self, table: sa.Table, bodies: dict[str, str]) -> None:
        for names in _batches(bodies):
            self._connection.execute(table.delete().where(table.c.name.in_(names)))
            rows = [{"name": name, "body": bodies[name]} for name in names]
            self._connection.execute(table.insert(), rows)

    def _tail(self, seen: int) -> list[Changes]:
        revisions: dict[int, Changes] = {}
        for revision, kind, body in self._connection.execute(_TAIL, {"seen": seen}).all():
            changes = revisions.setdefault(revision, Changes(revision))
            if kind == "policy":
                changes.policy = _decode(kind, body)
            elif kind in _CODECS:  # a later release may log more kinds
                getattr(changes, kind).append(_decode(kind, body))
        return list(revisions.values())

    def _snapshot(self) -> Changes:
        connection, policies = self._connection, schema.policies
        # Claims first, so that each one's host is among those read after.
        claims = connection.execute(sa.select(schema.claims)).all()
        hosts = connection.scalars(sa.select(schema.hosts.c.body)).all()
        newest = sa.select(policies.c.body).order_by(policies.c.version.desc()).limit(1)
        policy = connection.scalar(newest)
        return Changes(
            self.revision,
            is_snapshot=True,
            policy=_decode("policy", policy) if policy else None,
            hosts=[_decode("hosts", body) for body in hosts],
            claimed=[
                Claim(**row._asdict() | {"allocations": json.loads(row.allocations)})
                for row in claims
            ],
        )


def _claim_row(claim: Claim) -> dict[str, Any]:
    row = {name: getattr(claim, name) for name in _CLAIM_FIELDS}
    return row | {"allocations": json.dumps(claim.allocations)}


def _encode(kind: str, value: object) -> str:
    return _CODECS[kind].dump_json(value, exclude_defaults=True).decode()


def _decode(kind: str, body: str) -> Any:
    return _CODECS[kind].validate_json(body, extra="ignore")


def _batches(keys: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(keys)
    while batch := list(itertools.islice(remaining, _KEYS_IN_A_STATEMENT)):
        yield batch
