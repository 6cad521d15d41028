"""The versions of the policy: the newest whole, and deltas that lead back from it.

Each project's private aggregates have deltas of their own, apart from the rest of the policy. So a
project's oldest deltas can be deleted, and all else in every version stays as it was.

A delta is one of:

    {"value": VALUE}                          replaces the value
    {"keys": {KEY: DELTA}, "dropped": [KEY]}  changes a mapping
    {"items": [[START, STOP] or [VALUE]]}     makes a list of slices of the old one, and new items

The order of a mapping's keys is not kept.
"""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection, damaged
from scheduler._ledger.schema import policies, policy_deltas
from scheduler._ledger.tables.codec import Codec, bytes_in
from scheduler._ledger.tables.retention import ROW_BYTES, History, HistoryTable, Limit, Row
from scheduler._model.policy import Policy
from scheduler._model.records import Authorship, Changes, HostEdits, combined

#: Each project's private aggregates, and under None the rest of a policy.
_Parts = dict[str | None, dict[str, Any]]
Delta = dict[str, Any]

_POLICY = Codec(Policy)
_JSON = Codec(dict[str, Any], "Policy")
_DELTA = Codec(Delta, "delta of the policy")
_HOST_EDITS = Codec(HostEdits, "edit of hosts")

_ROW, _STEP = policies.c, policy_deltas.c
_WANTED = sa.bindparam("wanted", type_=sa.Integer)
_WHOLE = sa.select(_ROW.version, _ROW.body).limit(1)
_NEWEST = _WHOLE.order_by(_ROW.version.desc())
_WHOLE_FROM = _WHOLE.where(_ROW.version >= _WANTED, _ROW.body != "").order_by(_ROW.version)
_ADD = policies.insert()
_EMPTY = policies.update().where(_ROW.version == _WANTED).values(body="")
_LAST_STEP = sa.select(sa.func.max(_STEP.number))
_STEPS_BACK = (
    sa.select(_STEP.project_id, _STEP.body)
    .where(_STEP.version > _WANTED, _STEP.version <= sa.bindparam("whole"))
    .order_by(_STEP.version.desc())
)
_ADD_STEP = policy_deltas.insert()

# A delta's time is its version, which is all that `_forget` needs to know of one.
_HISTORY = HistoryTable(_STEP.number, _STEP.version, may_go=_STEP.project_id.is_not(None))
_REMOVE_IF_STEPLESS = policies.delete().where(
    _ROW.version == _WANTED, ~sa.exists().where(_STEP.version == _WANTED)
)
_FIRST_STEP_OF = sa.select(sa.func.min(_STEP.number)).where(
    _STEP.project_id == sa.bindparam("project")
)
_LEAD_TO_NOTHING = (
    policy_deltas.update()
    .where(_STEP.number == sa.bindparam("first"))
    .values(body=_DELTA.encode({"value": {}}))
)


class Policies:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(self, changes: Changes, now: float, limit: Limit) -> None:
        assert changes.policy and changes.authorship
        connection, version = self._connection, changes.policy.version
        body, summary = _POLICY.encode(changes.policy), changes.authorship.summary
        ((last, last_body),) = connection.read(_NEWEST) or [(0, "{}")]
        row = {
            "version": version,
            "applied_at": now,
            "body": body,
            "author": changes.authorship.author,
            "summary": summary,
            "host_edits": _HOST_EDITS.encode(changes.host_edits),
        }
        connection.write(_EMPTY, {"wanted": last})
        connection.write(_ADD, row)

        old, new = _parts_of(last_body), _parts_of(body)
        owners = [owner for owner in old | new if not is_same(old[owner], new[owner])]
        # A delta of no project is what keeps an operator's version for good.
        if None not in owners and (changes.host_edits or not owners):
            owners.append(None)
        steps = []
        for number, owner in enumerate(owners, (connection.scalar(_LAST_STEP) or 0) + 1):
            text = _DELTA.encode(delta_between(new[owner], old[owner]))
            size = 2 * ROW_BYTES + bytes_in(text) + bytes_in(summary or "") if owner else 0
            place = {"number": number, "version": version, "project_id": owner}
            steps.append(place | {"size": size, "body": text})
        connection.write_each(_ADD_STEP, steps)
        if any(owners):
            History(connection, _HISTORY, self._forget).trim(limit)

    def host_edits(self, old: int, new: int) -> HostEdits:
        """How the entries under `hosts:` differ between two versions, either way round."""
        if old > new:
            return {name: (b, a) for name, (a, b) in self.host_edits(new, old).items()}
        query = sa.select(_ROW.host_edits).where(_ROW.version > old, _ROW.version <= new)
        bodies = self._connection.column(query.order_by(_ROW.version))
        return combined(_HOST_EDITS.decode(body) for body in bodies if body)

    def as_of(self, version: int | None) -> Policy | None:
        """That version, or the newest. There is none before the first edit."""
        read = self._connection.read
        rows = read(_NEWEST) if version is None else read(_WHOLE_FROM, {"wanted": version})
        if not rows or version == 0:
            return None
        ((whole, body),) = rows
        if version in (None, whole):
            return _POLICY.decode(body)
        parts = _parts_of(body)
        try:
            for owner, step in read(_STEPS_BACK, {"wanted": version, "whole": whole}):
                parts[owner] = patched(parts[owner], _DELTA.decode(step))
        except (LookupError, TypeError, AttributeError) as problem:
            raise damaged(f"the policy's deltas do not lead back to version {version}") from problem
        rest = parts.pop(None, {})
        private = {name: one for part in parts.values() for name, one in part.items()}
        return _POLICY.decode(_JSON.encode(rest | {"version": version, "private": private}))

    def history(self, limit: int | None) -> list[tuple[int, float, Authorship]]:
        """Each version's number, time and authorship, newest first."""
        query = sa.select(_ROW.version, _ROW.applied_at, _ROW.author, _ROW.summary)
        rows = self._connection.read(query.order_by(_ROW.version.desc()).limit(limit))
        return [(version, at, Authorship(author, summary)) for version, at, author, summary in rows]

    def _forget(self, gone: list[Row]) -> None:
        """Before a project's oldest delta, it shows as having had no private aggregates."""
        connection = self._connection
        connection.write_each(_REMOVE_IF_STEPLESS, [{"wanted": row.time} for row in gone])
        first = connection.scalar(_FIRST_STEP_OF, {"project": gone[0].project_id})
        connection.write(_LEAD_TO_NOTHING, {"first": first})


def _parts_of(body: str) -> _Parts:
    rest = _JSON.decode(body)
    rest.pop("version", None)
    parts: _Parts = defaultdict(dict, {None: rest})
    for name, one in rest.pop("private", {}).items():
        parts[one["project_id"]][name] = one
    return parts


def is_same(old: Any, new: Any) -> bool:
    """Python's equality alone would take 1, 1.0 and true for one value."""
    return bool(old == new) and repr(old) == repr(new)


def delta_between(old: Any, new: Any) -> Delta:
    if isinstance(old, dict) and isinstance(new, dict):
        changed = {
            key: delta_between(old.get(key), value)
            for key, value in new.items()
            if key not in old or not is_same(old[key], value)
        }
        return {"keys": changed, "dropped": [key for key in old if key not in new]}
    if isinstance(old, list) and isinstance(new, list):
        return {"items": _pieces(old, new)}
    return {"value": new}


def patched(old: Any, delta: Delta) -> Any:
    """The mappings of `old` are changed in place."""
    if "keys" in delta:
        for key in delta["dropped"]:
            del old[key]
        for key, inner in delta["keys"].items():
            old[key] = patched(old.get(key), inner)
        return old
    if "items" in delta:
        new = []
        for piece in delta["items"]:
            new += old[slice(*piece)] if piece[1:] else piece
        return new
    return delta["value"]


def _pieces(old: list[Any], new: list[Any]) -> list[list[Any]]:
    """In one pass. difflib's time is quadratic when many items come or go."""
    texts = list(map(repr, old))
    places = {text: place for place, text in reversed(list(enumerate(texts)))}
    pieces: list[list[Any]] = []
    for item in new:
        text, last = repr(item), pieces[-1] if pieces else []
        if last[1:] and texts[last[1] : last[1] + 1] == [text]:
            last[1] += 1
        elif text in places:
            pieces.append([places[text], places[text] + 1])
        else:
            pieces.append([item])
    return pieces
