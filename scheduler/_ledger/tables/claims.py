"""The claims of instances."""

import functools
import operator
import sys

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection, Row
from scheduler._ledger.databases.statements import Values, among
from scheduler._ledger.schema import claims
from scheduler._ledger.tables.codec import Codec
from scheduler._model.amounts import Allocations, Amounts
from scheduler._model.claim import Claim
from scheduler._model.records import Changes

CLAIM = Codec(Claim)
_ALLOCATIONS: Codec[Allocations] = Codec(Allocations, "allocation")

_COLUMNS = claims.columns.keys()
_FIELDS_OF = operator.attrgetter(*_COLUMNS)
_OFTEN_ALIKE = ("host", "aggregate", "project_id")
_ALL = sa.select(claims)
_ADD = claims.insert()
_REMOVE = claims.delete().where(among(claims.c.id))
_ACTIVATE = claims.update().where(among(claims.c.id)).values(state="active", expires_at=sa.null())


class Claims:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def change(self, changes: Changes) -> None:
        if gone := [*changes.ended, *(claim.id for claim in changes.amended)]:
            self._connection.write_among(_REMOVE, gone)
        if new := [*changes.claimed, *changes.amended]:
            self._connection.write_each(_ADD, map(_row_of, new))
        if changes.activated:
            self._connection.write_among(_ACTIVATE, changes.activated)

    def all(self) -> list[Claim]:
        """Oldest first."""
        found = self._connection.stream(_ALL, functools.partial(_claim_of, {}))
        # The database would sort whole rows, on disk.
        return sorted(found, key=operator.attrgetter("revision"))


def _claim_of(known: dict[object, Amounts], row: Row) -> Claim:
    """Claims share the names and the amounts that they have in common."""
    fields = dict(zip(_COLUMNS, row, strict=True))
    fields["allocations"] = _ALLOCATIONS.decode(fields["allocations"])
    for name in _OFTEN_ALIKE:
        if isinstance(fields[name], str):
            fields[name] = sys.intern(fields[name])
    claim = CLAIM.from_columns(fields)
    for path, amounts in claim.allocations.items():
        claim.allocations[path] = known.setdefault(tuple(amounts.items()), amounts)
    return claim


def _row_of(claim: Claim) -> Values:
    row = dict(zip(_COLUMNS, _FIELDS_OF(claim), strict=True))
    row["allocations"] = _ALLOCATIONS.encode(claim.allocations)
    return row
