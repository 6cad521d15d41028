"""Makes room for a reservation by evicting as few preemptible leases as will do."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from scheduler.leases import steps
from scheduler.leases.planner import Planner
from scheduler.leases.timeline import PRESENCE
from scheduler.model.lease import Lease

#: How many sets of victims are tried, in the hope of one smaller than a set with none to spare.
SETS_TRIED = 1000


class Eviction:
    """For a lease that has its window, and does not fit in it as things stand."""

    def __init__(self, planner: Planner, lease: Lease) -> None:
        assert lease.start is not None
        self._planner, self._lease, self._start = planner, lease, lease.start
        draft = self._draft = planner.draft
        policy = draft.book.table.policy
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
        is_sudden = lease.start - draft.now < draft.book.notice
        self._candidates = [one for one in self._all if not (is_sudden and self._runs_before(one))]

    def carry_out(self) -> Lease | None:
        """The lease with its room; or None, and then nothing has been evicted."""
        if not (self._queued or self._candidates) or not self._without(self._candidates):
            return None
        victims = self._fewest()
        booked = self._without(victims)
        for other in self._queued:
            self._draft.put(other.unbooked())
        for victim in victims:
            self._evict(victim)
        return booked

    def lacks_only_notice(self) -> bool:
        return self._all != self._candidates and bool(self._without(self._all))

    def _fewest(self) -> Sequence[Lease]:
        ranked = self._most_useful_first()
        enough = bisect.bisect(
            range(len(ranked)), False, key=lambda count: bool(self._without(ranked[:count]))
        )
        victims = ranked[:enough]
        for spared in reversed(victims[:-1]):
            if self._without(fewer := [victim for victim in victims if victim is not spared]):
                victims = fewer
        smaller = (
            some for size in range(1, len(victims)) for some in itertools.combinations(ranked, size)
        )
        return next(filter(self._without, itertools.islice(smaller, SETS_TRIED)), victims)

    def _most_useful_first(self) -> list[Lease]:
        """On each host, the largest holds that leave room for one instance share the credit."""
        outline = self._planner.outline(self._lease)
        table = self._draft.calendar.during(self._start, self._lease.until)
        arrivals = {lease.id: lease.arrival for lease in self._candidates}
        held: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for lease in self._candidates:
            for hold in lease.claims():
                for _, name, amount in hold.portion(hold.host).parts():
                    held[hold.host][lease.id][name] += amount
        credit, cohort = Counter[str](), dict[str, int]()
        for name, leases in sorted(held.items()):
            if outline.hosts[row := table.row_named(name)]:
                wanted = Counter(outline.amounts)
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
            return self._planner.earliest(self._lease, self._start, self._start + 1)

    def _runs_before(self, other: Lease) -> bool:
        return other.state == "active" or (other.start or 0) < self._start

    def _evict(self, victim: Lease) -> None:
        """It runs on until its room is needed."""
        if self._runs_before(victim):
            owed = victim.owed + int(victim.until) - self._start
            self._draft.put(replace(victim, end=self._start, owed=owed, is_noticed=False))
        else:
            steps.requeue(self._draft, victim)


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
