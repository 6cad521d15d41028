"""Serves an aggregate's queue, by priority and then arrival.

The first that cannot start holds a reservation, or with `conservative` the first hundred do. It is
made of ordinary holds, so nothing needs to know of the queue in order to leave it alone.
"""

import json
import math
from collections.abc import Sequence

from scheduler.leases import steps
from scheduler.leases.planner import Planner
from scheduler.model.lease import Lease

#: One that is no later than the longer of these may keep its booked end, rather than lose its turn.
GRACE_S, GRACE_SHARE = 5, 0.02
#: Each early end moves them all, so there must be a limit.
CONSERVATIVE_DEPTH = 100


class Queue:
    def __init__(self, planner: Planner, aggregate: str, waiting: Sequence[Lease]) -> None:
        self._planner, self._draft = planner, planner.draft
        self._mode = self._draft.book.table.policy.aggregate(aggregate).backfill
        self._waiting = [lease for lease in waiting if lease.not_before <= self._draft.now]
        #: For each kind of request, the shortest duration that found no room.
        self._in_vain: dict[str, float] = {}

    def serve(self, everyone: bool) -> None:
        """Unless room has come free for `everyone`, only newcomers have anything to gain."""
        draft, holders = self._draft, list[Lease]()
        depth = CONSERVATIVE_DEPTH if self._mode == "conservative" else 1
        for at, listed in enumerate(self._waiting):
            lease = draft.get(listed.id) or listed
            may_gain = everyone or lease.id in draft.leases
            with steps.on_its_own(draft, lease):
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
        return bool(lease.holds) or (is_strict and not self._planner.at_best(lease).refusal)

    def _advance(self, lease: Lease, at: int) -> Lease:
        """Start it, or give it the earliest reservation that it can have."""
        draft, planner = self._draft, self._planner
        if lease.start is not None and lease.start > draft.now:
            sooner = planner.earliest(lease, draft.now, before=lease.start)
            return self._take(sooner) if sooner else lease
        obstacles = steps.obstacles(draft, lease) if lease.holds else {}
        grace = max(GRACE_S, GRACE_SHARE * (lease.duration or 0))
        if lease.start is not None and not obstacles and draft.now - lease.start <= grace:
            in_full = planner.at(lease, draft.now) if lease.start < draft.now else None
            return steps.start(draft, in_full or lease)

        later = filter(None, (draft.get(other.id) for other in self._waiting[at + 1 :]))
        behind = [other for other in later if other.holds]
        # Its room may be free at any moment, so it gives that up only to start at once.
        booked = self._earliest(lease, draft.now + 1 if obstacles else math.inf, ignoring=behind)
        if not booked:
            if obstacles:
                return steps.flag(draft, lease, min(obstacles.values()))
            return draft.put(lease.unbooked())
        for other in behind:
            draft.put(other.unbooked())
        return self._take(booked)

    def _backfill(self, lease: Lease, head: Lease) -> None:
        """Start it now, if the head of the queue can still start when it was promised to."""
        draft, planner = self._draft, self._planner
        if not (unhindered := self._earliest(lease, draft.now + 1, ignoring=[head])):
            return
        if beside := planner.at(lease, draft.now):
            self._take(beside)
        elif head.start is not None and head.start > draft.now:
            # The head was promised a time, and other hosts may do for it.
            with draft.calendar.supposing(unhindered.claims()):
                moved = planner.earliest(head, head.start, head.start + 1)
            if moved:
                draft.put(moved)
                self._take(unhindered)

    def _earliest(self, lease: Lease, before: float, ignoring: list[Lease]) -> Lease | None:
        """A long queue is mostly alike, so what has just failed is not tried again."""
        members = [{**member, "uuid": None} for member in lease.request["instances"]]
        kind = json.dumps([lease.request | {"instances": members}, str(lease.private), before])
        duration = lease.duration or math.inf
        if kind in self._in_vain and duration >= self._in_vain[kind] and not lease.holds:
            return None
        with self._draft.without(ignoring):
            booked = self._planner.earliest(lease, self._draft.now, before)
        if not booked:
            self._in_vain[kind] = duration
        return booked

    def _take(self, booked: Lease) -> Lease:
        if booked.start == self._draft.now:
            return steps.start(self._draft, booked)
        return self._draft.put(booked)
