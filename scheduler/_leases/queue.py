"""Serves an aggregate's queue, by priority and then arrival.

The first that cannot start holds a reservation, or with `conservative` the first hundred do. It is
made of ordinary holds, so nothing needs to know of the queue in order to leave it alone.
"""

import json
import math
from collections.abc import Sequence

from scheduler._leases.hold_checks import awaits_reports
from scheduler._leases.planner import LeasePlanner
from scheduler._model.lease import Lease

#: One that is no later than the longer of these may keep its booked end, rather than lose its turn.
GRACE_S, GRACE_SHARE = 5, 0.02
#: Each early end moves them all, so there must be a limit.
CONSERVATIVE_DEPTH = 100


class Queue:
    def __init__(self, planner: LeasePlanner, aggregate: str, waiting: Sequence[Lease]) -> None:
        self._planner, self._draft = planner, planner.draft
        self._mode = self._draft.index.table.policy.aggregate(aggregate).backfill
        self._waiting = [lease for lease in waiting if lease.not_before <= self._draft.now]
        self._not_booked, self._not_backfilled = _Failures(), _Failures()

    def serve(self, everyone: bool) -> None:
        """Unless room has come free for `everyone`, only newcomers have anything to gain."""
        draft, holders = self._draft, list[Lease]()
        depth = CONSERVATIVE_DEPTH if self._mode == "conservative" else 1
        for at, listed in enumerate(self._waiting):
            draft.index.table.pause()
            lease = draft.get(listed.id) or listed
            may_gain = everyone or lease.id in draft.leases
            with draft.on_its_own(lease):
                if len(holders) < depth:
                    lease = self._advance(lease, at) if may_gain else lease
                    holders += [lease] if self._bars_the_way(lease) else []
                elif lease.holds:
                    draft.put(lease.unbooked())
                elif may_gain and self._mode != "off":
                    self._backfill(lease, draft.get(holders[0].id) or holders[0])

    def _bars_the_way(self, lease: Lease) -> bool:
        """One with no start in sight bars nobody, unless the order is strict and it could fit."""
        if lease.state != "queued":
            return False
        is_strict = self._mode == "off"
        return bool(lease.holds) or (is_strict and not self._planner.on_empty_fleet(lease).refusal)

    def _advance(self, lease: Lease, at: int) -> Lease:
        """Start it, or give it the earliest reservation that it can have."""
        draft, planner = self._draft, self._planner
        if lease.start is not None and lease.start > draft.now:
            sooner = planner.earliest(lease, draft.now, before=lease.start)
            return self._take(sooner) if sooner else lease
        if lease.holds and awaits_reports(draft.index.table, lease.claims()):
            return lease
        obstacles = planner.obstacles(lease) if lease.holds else {}
        if obstacles and planner.unsuitable_now(lease):
            lease, obstacles = draft.put(lease.unbooked()), {}
        grace = max(GRACE_S, GRACE_SHARE * (lease.duration or 0))
        if lease.start is not None and not obstacles and draft.now - lease.start <= grace:
            in_full = planner.at(lease, draft.now) if lease.start < draft.now else None
            return draft.start(in_full or lease)

        if not lease.holds and self._not_booked.covers(lease):
            return lease
        later = filter(None, (draft.get(other.id) for other in self._waiting[at + 1 :]))
        behind = [other for other in later if other.holds]
        with draft.without(behind):
            # Its room may be free at any moment, so it gives that up only to start at once.
            booked = planner.earliest(lease, draft.now, draft.now + 1 if obstacles else math.inf)
        if not booked:
            if obstacles:
                return draft.flag(lease, min(obstacles.values()))
            self._not_booked.add(lease)
            return draft.put(lease.unbooked())
        for other in behind:
            draft.put(other.unbooked())
        return self._take(booked)

    def _backfill(self, lease: Lease, head: Lease) -> None:
        """Start it now, if the head of the queue can still start when it was promised to."""
        draft, planner, soon = self._draft, self._planner, self._draft.now + 1
        if self._not_backfilled.covers(lease):
            return
        if beside := planner.earliest(lease, draft.now, soon):
            self._take(beside)
            return
        if head.start is not None and head.start > draft.now:
            # The head was promised a time, and other hosts may do for it.
            with draft.without([head]):
                in_its_room = planner.earliest(lease, draft.now, soon)
            with draft.calendar.supposing(in_its_room.claims() if in_its_room else ()):
                moved = in_its_room and planner.earliest(head, head.start, head.start + 1)
            if in_its_room and moved:
                draft.put(moved)
                self._take(in_its_room)
                return
        self._not_backfilled.add(lease)

    def _take(self, booked: Lease) -> Lease:
        if booked.start == self._draft.now:
            return self._draft.start(booked)
        return self._draft.put(booked)


class _Failures:
    """A long queue is mostly alike. What asks for no less than one that failed is not tried."""

    def __init__(self) -> None:
        self._failed: dict[str, list[tuple[int, float]]] = {}

    def add(self, lease: Lease) -> None:
        kind, size = _kind_and_size(lease)
        self._failed.setdefault(kind, []).append(size)

    def covers(self, lease: Lease) -> bool:
        kind, (count, duration) = _kind_and_size(lease)
        return any(count >= n and duration >= time for n, time in self._failed.get(kind, ()))


def _kind_and_size(lease: Lease) -> tuple[str, tuple[int, float]]:
    members = lease.request["instances"]
    own = [{**member, "uuid": at} for at, member in enumerate(members) if len(member) > 1]
    wanted = lease.private and lease.private.wanted.model_dump_json()
    kind = json.dumps([lease.request | {"instances": own}, wanted])
    return kind, (len(members), lease.duration or math.inf)
