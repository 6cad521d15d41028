"""The record of decisions, bounded by age and by number."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from scheduler.ledger.codec import Codec
from scheduler.ledger.schema import choices, decisions
from scheduler.model.context import new_request_id
from scheduler.model.decision import Choice, Choices, Decision, Replay
from scheduler.model.settings import Settings

_PRUNE_EVERY = 100
# A refused instance has no choice to store, so a large refusal should not crowd out the rest.
_REFUSED_TO_ONE = 20

_DECISION = Codec(Decision)
_CHOICE = Codec(Choice)

_NEWEST = sa.select(sa.func.coalesce(sa.func.max(decisions.c.number), 0)).scalar_subquery()
_NEWEST_AND_TAKEN = sa.select(
    _NEWEST, sa.exists().where(decisions.c.request_id == sa.bindparam("request_id"))
)
_ADD_DECISION = decisions.insert()
_ADD_CHOICE = choices.insert()
_NOTE_END = (
    choices.update()
    .where(choices.c.instance_uuid == sa.bindparam("uuid"), choices.c.ended_after.is_(None))
    .values(ended_after=_NEWEST)
)


class Decisions:
    def __init__(self, connection: sa.Connection, settings: Settings, now: float) -> None:
        self._connection = connection
        self._most = settings.max_decisions
        self._since = now - settings.decision_retention

    def add(self, decision: Decision, chosen: Choices) -> str:
        """Return its id, which is new if a caller has used the same request id twice."""
        execute = self._connection.execute
        newest, is_taken = execute(_NEWEST_AND_TAKEN, {"request_id": decision.request_id}).one()
        if is_taken:
            decision = replace(decision, request_id=new_request_id())
        number = newest + math.ceil(len(chosen) / (_REFUSED_TO_ONE if decision.refusal else 1))
        execute(
            _ADD_DECISION,
            {
                "number": number,
                "request_id": decision.request_id,
                "call_name": decision.call,
                "project_id": decision.project_id,
                "decided_at": decision.decided_at,
                "body": _DECISION.encode(decision),
            },
        )
        execute(
            _ADD_CHOICE,
            [
                {"number": number, "instance_uuid": uuid, "body": choice and _CHOICE.encode(choice)}
                for uuid, choice in chosen.items()
            ],
        )
        if number // _PRUNE_EVERY > newest // _PRUNE_EVERY:
            self._prune()
        return decision.request_id

    def note_ends(self, instances: Iterable[str]) -> None:
        """These have no claim any more."""
        if rows := [{"uuid": uuid} for uuid in instances]:
            self._connection.execute(_NOTE_END, rows)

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

    def recent(self, call: str, limit: int) -> list[Replay]:
        """The last decisions of one call, oldest first."""
        found = self._newest(decisions.c.call_name == call, limit)
        replays = {number: Replay(number, found[number], {}) for number in sorted(found)}
        c = choices.c
        query = sa.select(c.number, c.instance_uuid, c.ended_after)
        rows = self._connection.execute(query.where(c.number >= min(found))) if found else ()
        for number, uuid, ended_after in rows:
            if number in replays:
                replays[number].ends[uuid] = number if found[number].refusal else ended_after
        return list(replays.values())

    def choices_of(self, decision: Decision) -> Choices:
        number = sa.select(decisions.c.number).where(decisions.c.request_id == decision.request_id)
        rows = self._connection.execute(sa.select(choices).where(choices.c.number.in_(number)))
        return {row.instance_uuid: row.body and _CHOICE.decode(row.body) for row in rows}

    def _newest(self, which: sa.ColumnElement[bool], limit: int) -> dict[int, Decision]:
        query = self._kept().add_columns(decisions.c.body).where(which)
        rows = self._connection.execute(query.order_by(decisions.c.number.desc()).limit(limit))
        return {number: _DECISION.decode(body) for number, body in rows}

    def _kept(self) -> sa.Select[Any]:
        newest = _NEWEST.correlate(None)
        return sa.select(decisions.c.number).where(
            decisions.c.number > newest - self._most, decisions.c.decided_at >= self._since
        )

    def _prune(self) -> None:
        first_kept = self._kept().order_by(decisions.c.number).limit(1)
        if (number := self._connection.scalar(first_kept)) is not None:
            for table in (decisions, choices):
                self._connection.execute(table.delete().where(table.c.number < number))
