"""The record of decisions, bounded by age, and for each project by number and by size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection, Query, Values, among, batches
from scheduler._ledger.schema import choices, decisions
from scheduler._ledger.tables.codec import Codec, bytes_in
from scheduler._ledger.tables.retention import ROW_BYTES, History, HistoryTable, Limits, Row
from scheduler._model.context import new_request_id
from scheduler._model.decision import WHOLE_BYTES, Choice, Choices, Decision, Replay
from scheduler._model.settings import Settings

# A refused instance has no choice to store, so a large refusal should not crowd out the rest.
_REFUSED_TO_ONE = 20
#: About what a choice takes beside its body and its instance's id, which is stored three times.
_CHOICE_BYTES = 40

_DECISION = Codec(Decision)
_CHOICE = Codec(Choice)

_NEWEST = sa.select(sa.func.coalesce(sa.func.max(decisions.c.number), 0)).scalar_subquery()
_NEWEST_AND_TAKEN = sa.union_all(
    sa.select(_NEWEST, sa.null()),
    sa.select(decisions.c.number, decisions.c.request_id).where(among(decisions.c.request_id)),
)
_ADD_DECISION = decisions.insert()
_ADD_CHOICE = choices.insert().values(
    {name: sa.bindparam(name) for name in ("number", "instance_uuid", "body")}
)
_NOTE_END = (
    choices.update()
    .where(among(choices.c.instance_uuid), choices.c.ended_after.is_(None))
    .values(ended_after=_NEWEST)
)
_HISTORY = HistoryTable(decisions.c.number, decisions.c.decided_at)
_REMOVE_CHOICES = choices.delete().where(among(choices.c.number))


def numbering(request_ids: Iterable[str]) -> list[Query]:
    """What is read before decisions are added."""
    return [(_NEWEST_AND_TAKEN, keys) for keys in batches(request_ids)]


class Decisions:
    def __init__(self, connection: Connection, settings: Settings, now: float) -> None:
        self._connection = connection
        self._limit = Limits.of(settings).decisions
        self._since = now - settings.decision_retention

    def add(self, made: Sequence[tuple[Decision, Choices]]) -> list[str]:
        """Return their ids. One is new if a caller has used the same request id twice."""
        connection, ids = self._connection, [decision.request_id for decision, _ in made]
        known = [row for query in numbering(ids) for row in connection.read(*query)]
        newest, taken = max(number for number, _ in known), {key for _, key in known}
        rows, choice_rows = list[Values](), list[Values]()
        for at, (decision, chosen) in enumerate(made):
            if decision.request_id in taken:
                ids[at] = new_request_id()
                decision = replace(decision, request_id=ids[at])
            taken.add(ids[at])
            rows.append(_row_of(newest + 1 + at, decision, chosen, choice_rows))
        connection.write_each(_ADD_DECISION, rows)
        connection.write_each(_ADD_CHOICE, choice_rows)
        largest = (max(row[key] for row in rows) for key in ("size", "instances"))
        if self._limit.is_due((newest, newest + len(rows)), *largest):
            History(connection, _HISTORY, self._remove_choices).trim(self._limit, self._since)
        return ids

    def note_ends(self, instances: Iterable[str]) -> None:
        """These have no claim any more."""
        self._connection.write_among(_NOTE_END, instances)

    def about(self, key: str, limit: int, project_id: str | None) -> list[Decision]:
        """Those for an instance or a request id, newest first. A project narrows them."""
        of_instance = sa.select(choices.c.number).where(choices.c.instance_uuid == key)
        # Two queries, since one with OR would use neither index on some servers.
        for which in (decisions.c.number.in_(of_instance), decisions.c.request_id == key):
            if project_id is not None:
                which &= decisions.c.project_id == project_id
            if found := self._newest(which, limit):
                return list(found.values())
        return []

    def latest(
        self,
        project_id: str | None,
        refused: bool,
        times: tuple[float | None, float | None],
        before: int | None,
        limit: int,
    ) -> dict[int, Decision]:
        """By number, newest first."""
        c, (since, until) = decisions.c, times
        wanted = [] if before is None else [c.number < before]
        if since is not None:
            wanted.append(c.decided_at >= since)
        if until is not None:
            wanted.append(c.decided_at < until)
        if project_id is not None:
            wanted.append(c.project_id == project_id)
        if refused:
            wanted.append(sa.exists().where(choices.c.number == c.number, choices.c.body.is_(None)))
        return self._newest(sa.and_(sa.true(), *wanted), limit)

    def recent(self, call: str, limit: int) -> list[Replay]:
        """The last decisions of one call, oldest first."""
        found = self._newest(decisions.c.call_name == call, limit)
        replays = {number: Replay(number, found[number], {}, {}) for number in sorted(found)}
        c = choices.c
        query = sa.select(c.number, c.instance_uuid, c.ended_after, c.body)
        rows = self._connection.read(query.where(c.number >= min(found))) if found else ()
        for number, uuid, ended_after, body in rows:
            if number in replays:
                replays[number].ends[uuid] = number if found[number].refusal else ended_after
                if body:
                    replays[number].hosts[uuid] = _CHOICE.decode(body)["host"]
        return list(replays.values())

    def choices_of(self, decision: Decision) -> Choices:
        number = sa.select(decisions.c.number).where(decisions.c.request_id == decision.request_id)
        c = choices.c
        rows = self._connection.read(sa.select(c.instance_uuid, c.body).where(c.number.in_(number)))
        return {uuid: body and _CHOICE.decode(body) for uuid, body in rows}

    def _newest(self, which: sa.ColumnElement[bool], limit: int) -> dict[int, Decision]:
        c = decisions.c
        query = sa.select(c.number, c.body).where(c.decided_at >= self._since, which)
        rows = self._connection.read(query.order_by(c.number.desc()).limit(limit))
        return {number: _DECISION.decode(body) for number, body in rows}

    def _remove_choices(self, gone: list[Row]) -> None:
        self._connection.write_among(_REMOVE_CHOICES, [row.key for row in gone])


def _row_of(number: int, decision: Decision, chosen: Choices, choice_rows: list[Values]) -> Values:
    """The rows of its choices are added to `choice_rows`."""
    if bytes_in(body := _DECISION.encode(decision)) > WHOLE_BYTES:
        decision = decision.cut_down()
        body = _DECISION.encode(decision)
        listed = (member["uuid"] for member in decision.request["instances"])
        chosen = {uuid: chosen[uuid] for uuid in listed if uuid in chosen}
    size = ROW_BYTES + bytes_in(body)
    for uuid, choice in chosen.items():
        text = _CHOICE.encode(choice) if choice else None
        choice_rows.append({"number": number, "instance_uuid": uuid, "body": text})
        size += _CHOICE_BYTES + 3 * bytes_in(uuid) + bytes_in(text or "")
    return {
        "number": number,
        "request_id": decision.request_id,
        "call_name": decision.call,
        "project_id": decision.project_id,
        "decided_at": decision.decided_at,
        "body": body,
        "size": size,
        "instances": math.ceil(len(chosen) / (_REFUSED_TO_ONE if decision.refusal else 1)),
    }
