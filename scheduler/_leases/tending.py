"""Does whatever has fallen due, in the one order in which it is safe."""

import contextlib
from collections.abc import Callable, Iterable

from scheduler._leases import steps
from scheduler._leases.extending import reprieve
from scheduler._leases.mending import mend
from scheduler._leases.planner import Planner
from scheduler._leases.queue import Queue
from scheduler._leases.soundness import awaits_reports
from scheduler._model.lease import Lease
from scheduler.errors import SchedulerError

# One lease moving up can let an earlier one move up too. What is left waits for the next change.
_ROUNDS = 5


def tend(
    planner: Planner,
    serves: Callable[[str], bool],
    due: set[str],
    troubled: Iterable[str],
    with_queues: bool = True,
) -> None:
    """Leases start and end in every aggregate. The rest is done where this process `serves`."""
    draft, book = planner.draft, planner.draft.book
    # Ends come first: until then the calendar takes an overstaying instance to be gone.
    for lease in draft.live(due):
        if lease.until <= draft.now:
            steps.run_out(draft, lease)
        draft.capacity_freed |= lease.state == "queued" and lease.id in due

    for lease in draft.live(troubled):
        if lease.state == "queued" and serves(lease.aggregate):
            with steps.on_its_own(draft, lease):
                if steps.troubles(draft, lease) or planner.unsuitable_at_best(lease):
                    draft.put(lease.unbooked())
    for _ in range(_ROUNDS):
        capacity_freed, draft.capacity_freed = draft.capacity_freed, False
        _keep_promises(planner, serves, due.union(troubled, book.at_risk if capacity_freed else ()))
        if draft.may_reprieve:
            draft.may_reprieve = False
            for lease in draft.live(book.cut_short):
                if lease.owed and serves(lease.aggregate):
                    reprieve(planner, lease)
        if with_queues:
            _serve_queues(planner, serves, capacity_freed)
        if not draft.capacity_freed:
            break
    for lease in draft.live(due):
        steps.give_notice(draft, lease)
    draft.is_tended = True


def _keep_promises(planner: Planner, serves: Callable[[str], bool], ids: set[str]) -> None:
    draft = planner.draft
    for lease in sorted(draft.live(ids), key=lambda lease: (lease.start or 0, lease.arrival)):
        draft.book.table.pause()
        if lease.state == "queued":
            continue
        if serves(lease.aggregate):
            with steps.on_its_own(draft, lease):
                mend(planner, lease)
        elif steps.time_has_come(draft, lease):
            # If this process lacks the stack's plugins, the aggregate's own workers see to it.
            with contextlib.suppress(SchedulerError):
                is_known = not awaits_reports(draft.book.table, lease.claims())
                if is_known and not steps.obstacles(planner, lease):
                    steps.start(draft, lease)


def _serve_queues(planner: Planner, serves: Callable[[str], bool], everyone: bool) -> None:
    draft, queues = planner.draft, dict[str, list[Lease]]()
    if everyone or any(lease.state == "queued" for lease in draft.leases.values()):
        for lease in draft.live(draft.book.queued):
            if lease.state == "queued" and serves(lease.aggregate):
                queues.setdefault(lease.aggregate, []).append(lease)
    for aggregate, waiting in queues.items():
        Queue(planner, aggregate, waiting).serve(everyone)
