"""Makes room for a reservation by evicting as few preemptible leases as will do."""

import bisect
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from scheduler._leases.calendar import PRESENCE
from scheduler._leases.planner import LeasePlanner
from scheduler._model.lease import Lease

#: How many sets of victims are tried, in the hope of one smaller than a set with none to spare.
SETS_TRIED = 1000


class Eviction:
    """For a lease that has its window, and does not fit in it as things stand."""

    def __init__(self, planner: LeasePlanner, lease: Lease) -> None:
        assert lease.start is not None
        self._planner, self._lease, self._start = planner, lease, lease.start
        draft = self._draft = planner.draft
        policy = draft.index.table.policy
        may_evict = policy.aggregate(lease.aggregate).preemption and not lease.preemptible
        ids = draft.calendar.leases_during(lease.start, lease.until) if may_evict else ()
        preemptible = [
            other
            for other in filter(None, map(draft.get, ids))
            if other.preemptible and policy.aggregate(other.aggregate).preemption
        ]
        #: These lose only a place in the calendar, so they do not count as victims.
        self._queued = [other for other in preemptible if other.state == "queued"]
        self._all = [other for other in preemptible if other.state != "queued"]
        is_sudden = lease.start - draft.now < draft.index.notice
        self._candidates = [one for one in self._all if not (is_sudden and self._runs_before(one))]

    def carry_out(self) -> bool:
        """Give the lease its room, or else evict nothing."""
        if not (self._queued or self._candidates) or not self._without(self._candidates):
            return False
        with self._draft.without(self._queued):
            victims = self._fewest()
        booked = self._without(victims)
        assert booked
        for victim in victims:
            self._evict(victim)
        self._draft.put(booked)
        self._draft.displace(self._queued, by=booked.id)
        return True

    def lacks_only_notice(self) -> bool:
        return len(self._all) > len(self._candidates) and bool(self._without(self._all))

    def _fewest(self) -> Sequence[Lease]:
        ranked, least = self._most_useful_first(), self._lower_bound()
        enough = bisect.bisect(
            range(len(ranked)), False, least, key=lambda count: bool(self._without(ranked[:count]))
        )
        victims = self._with_none_to_spare(ranked[:enough], least)
        sizes = range(max(1, least), len(victims))
        smaller = (some for size in sizes for some in itertools.combinations(ranked, size))
        # Large sets cost more to try, and have less hope.
        tries = SETS_TRIED * 10 // max(10, len(victims))
        return next(filter(self._without, itertools.islice(smaller, tries)), victims)

    def _with_none_to_spare(self, victims: list[Lease], least: int) -> list[Lease]:
        booked = self._without(victims)
        used = {place for hold in (booked.claims() if booked else ()) for place in hold.places}
        near = [one for one in victims if any(used.intersection(c.places) for c in one.claims())]
        if len(near) < len(victims) and self._without(near):
            victims = near
        needed, calendar = list(victims), self._draft.calendar
        with self._draft.without(victims), contextlib.ExitStack() as spared:
            for victim in reversed(victims):
                if len(needed) == least:
                    break
                its_room = self._draft.room_of(victim)
                with calendar.supposing(its_room):
                    is_needed = not self._fits()
                if not is_needed:
                    needed.remove(victim)
                    spared.enter_context(calendar.supposing(its_room))
        return needed

    def _lower_bound(self) -> int:
        """How many it takes, largest first, to make up what the hosts lack in total."""
        minimum, least = self._planner.minimum(self._lease), 0
        table = self._draft.calendar.during(self._start, self._lease.until)
        claims = [lease.claims() for lease in self._candidates]
        for name, amount in minimum.amounts.items():
            if name != PRESENCE:
                lacking = amount * minimum.count - table.free(name)[minimum.hosts].sum()
                sizes = (
                    sum(n for c in some for _, of, n in c.parts() if of == name) for some in claims
                )
                freed = itertools.accumulate(sorted(sizes, reverse=True), initial=0)
                least = max(least, bisect.bisect_left(list(freed), lacking))
        return min(least, len(claims))

    def _most_useful_first(self) -> list[Lease]:
        """On each host, the largest holds that leave room for one instance share the credit."""
        minimum = self._planner.minimum(self._lease)
        table = self._draft.calendar.during(self._start, self._lease.until)
        arrivals = {lease.id: lease.arrival for lease in self._candidates}
        held: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for lease in self._candidates:
            for hold in lease.claims():
                for _, name, amount in hold.portion(hold.host).parts():
                    held[hold.host][lease.id][name] += amount
        credit, cohort = Counter[str](), dict[str, int]()
        for name, leases in sorted(held.items()):
            if minimum.hosts[row := table.row_named(name)]:
                wanted = Counter(minimum.amounts)
                lacking = wanted - Counter(table.hosts[row].free_amounts())
                needed = _largest_that_cover(leases, lacking or wanted)
                for key in needed:
                    credit[key] += 10**6 // len(needed)
                    cohort.setdefault(key, max(arrivals[other] for other in needed))

        def rank(lease: Lease) -> tuple[int, ...]:
            # Among equals: one that has not begun, then the lowest priority, then the newest.
            cost = self._runs_before(lease), lease.priority, -cohort.get(lease.id, 0)
            return -credit[lease.id], *cost, -lease.arrival

        return sorted(self._candidates, key=rank)

    def _without(self, victims: Collection[Lease]) -> Lease | None:
        with self._draft.without([*self._queued, *victims]):
            return self._fits()

    def _fits(self) -> Lease | None:
        return self._planner.earliest(self._lease, self._start, self._start + 1)

    def _runs_before(self, other: Lease) -> bool:
        return other.state == "active" or (other.start or 0) < self._start

    def _evict(self, victim: Lease) -> None:
        """It runs on until its room is needed."""
        if self._runs_before(victim):
            owed = victim.owed + int(victim.until) - self._start
            self._draft.put(replace(victim, end=self._start, owed=owed, is_noticed=False))
        else:
            self._draft.requeue(victim)


def _largest_that_cover(held: dict[str, Counter[str]], lacking: Counter[str]) -> list[str]:
    """The leases on one host to take, until nothing is lacking."""
    if PRESENCE in lacking:
        return list(held)
    needed: list[str] = []
    for key in sorted(held, key=lambda k: (-sum(held[k][n] / lacking[n] for n in lacking), k)):
        needed.append(key)
        if not (lacking := lacking - held[key]):
            return needed
    return []
