"""The record of decisions, bounded by age and by number."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection, Query
from scheduler._ledger.databases.statements import among
from scheduler._ledger.schema import choices, decisions
from scheduler._ledger.tables.codec import Codec
from scheduler._model.context import new_request_id
from scheduler._model.decision import Choice, Choices, Decision, Replay
from scheduler._model.settings import Settings

# Little and often, so that no call pays for much, even when all have grown old at once.
_PRUNE_EVERY = 10
_PRUNED_FOR_EACH_ADDED = 3
# A refused instance has no choice to store, so a large refusal should not crowd out the rest.
_REFUSED_TO_ONE = 20

_DECISION = Codec(Decision)
_CHOICE = Codec(Choice)

_NEWEST = sa.select(sa.func.coalesce(sa.func.max(decisions.c.number), 0)).scalar_subquery()
_FIRST = sa.select(sa.func.min(decisions.c.number)).scalar_subquery()
_NEWEST_AND_TAKEN = sa.select(
    _NEWEST, sa.exists().where(decisions.c.request_id == sa.bindparam("request_id"))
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
_OLDEST = (
    sa.select(decisions.c.number, decisions.c.decided_at)
    .where(decisions.c.number < _FIRST.correlate(None) + sa.bindparam("span", type_=sa.BigInteger))
    .order_by(decisions.c.number)
)
_PRUNE = [t.delete().where(t.c.number <= sa.bindparam("last")) for t in (decisions, choices)]


def numbering(request_id: str) -> Query:
    """What is read before a decision is added."""
    return _NEWEST_AND_TAKEN, {"request_id": request_id}


class Decisions:
    def __init__(self, connection: Connection, settings: Settings, now: float) -> None:
        self._connection = connection
        self._most = settings.max_decisions
        self._since = now - settings.decision_retention

    def add(self, decision: Decision, chosen: Choices) -> str:
        """Return its id, which is new if a caller has used the same request id twice."""
        connection = self._connection
        ((newest, is_taken),) = connection.read(*numbering(decision.request_id))
        if is_taken:
            decision = replace(decision, request_id=new_request_id())
        number = newest + math.ceil(len(chosen) / (_REFUSED_TO_ONE if decision.refusal else 1))
        if number // _PRUNE_EVERY > newest // _PRUNE_EVERY:
            added = max(_PRUNE_EVERY, number - newest)
            self._prune(up_to=number - self._most, most=_PRUNED_FOR_EACH_ADDED * added)
        connection.write(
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
        connection.write_each(
            _ADD_CHOICE,
            [
                {"number": number, "instance_uuid": uuid, "body": choice and _CHOICE.encode(choice)}
                for uuid, choice in chosen.items()
            ],
        )
        return decision.request_id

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
        replays = {number: Replay(number, found[number], {}) for number in sorted(found)}
        c = choices.c
        query = sa.select(c.number, c.instance_uuid, c.ended_after)
        rows = self._connection.read(query.where(c.number >= min(found))) if found else ()
        for number, uuid, ended_after in rows:
            if number in replays:
                replays[number].ends[uuid] = number if found[number].refusal else ended_after
        return list(replays.values())

    def choices_of(self, decision: Decision) -> Choices:
        number = sa.select(decisions.c.number).where(decisions.c.request_id == decision.request_id)
        c = choices.c
        rows = self._connection.read(sa.select(c.instance_uuid, c.body).where(c.number.in_(number)))
        return {uuid: body and _CHOICE.decode(body) for uuid, body in rows}

    def _newest(self, which: sa.ColumnElement[bool], limit: int) -> dict[int, Decision]:
        c = decisions.c
        is_kept = (c.number > _NEWEST.correlate(None) - self._most) & (c.decided_at >= self._since)
        query = sa.select(c.number, c.body).where(is_kept, which)
        rows = self._connection.read(query.order_by(c.number.desc()).limit(limit))
        return {number: _DECISION.decode(body) for number, body in rows}

    def _prune(self, up_to: int, most: int) -> None:
        """Decisions of about `most` instances, if there are any up to that number or too old."""
        oldest = self._connection.read(_OLDEST, {"span": most})
        gone = list(
            itertools.takewhile(lambda row: row[0] <= up_to or row[1] < self._since, oldest)
        )
        for statement in _PRUNE if gone else ():
            self._connection.write(statement, {"last": gone[-1][0]})
