"""The steps of one lease's life that need no search."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from scheduler._leases.draft import Draft
from scheduler._leases.hold_checks import against_groups, hold_problem, without_room
from scheduler._leases.planner import LeasePlanner
from scheduler._leases.whole_hosts import USED_BY_THE_SYSTEM
from scheduler._model.lease import Lease
from scheduler.errors import SchedulerError

UNPLANNABLE = "it cannot be planned"


def time_has_come(draft: Draft, lease: Lease) -> bool:
    return lease.state == "reserved" and (lease.start or 0) <= draft.now


def obstacles(planner: LeasePlanner, lease: Lease) -> dict[str, str]:
    """What keeps each of its instances from starting now."""
    table, holds = planner.draft.calendar.running(), lease.claims()
    crowded = without_room(table, holds, USED_BY_THE_SYSTEM if lease.private else ())
    return (
        planner.unsuitable_now(lease)
        | against_groups(table, holds)
        | crowded
        | _without_a_host(lease)
    )


def hold_problems(draft: Draft, lease: Lease) -> dict[str, str]:
    """What has gone wrong with the room of each of its instances, whenever it is to start."""
    table, causes = draft.index.table, {} if lease.start is None else _without_a_host(lease)
    return causes | {
        c.instance_uuid: why for c in lease.claims() if (why := hold_problem(table, c))
    }


def _without_a_host(lease: Lease) -> dict[str, str]:
    housed = {hold.uuid for hold in lease.holds}
    return {uuid: "a host has been deleted" for uuid in lease.members if uuid not in housed}


def start(draft: Draft, lease: Lease) -> Lease:
    started = replace(lease, state="active", start=draft.now, at_risk=None, is_noticed=False)
    return draft.put(started, "start")


def give_notice(draft: Draft, lease: Lease) -> None:
    is_near = lease.until - draft.index.notice <= draft.now
    if lease.state == "active" and is_near and not lease.is_noticed:
        draft.put(replace(lease, is_noticed=True), "notice", "preemption" if lease.owed else "end")


def run_out(draft: Draft, lease: Lease) -> None:
    """Its window is over."""
    if lease.state == "queued":
        draft.put(lease.unbooked())
    elif lease.owed:
        requeue(draft, lease)
    else:
        reason = "its time is up" if lease.state == "active" else "it could not start in its time"
        draft.put(replace(lease, state="ended", at_risk=None), "end", reason)


def requeue(draft: Draft, lease: Lease) -> None:
    """It is preempted, and waits to run for the time that it has left."""
    assert lease.start is not None and lease.end is not None
    is_active = lease.state == "active"
    queued = replace(
        lease.unbooked(),
        state="queued",
        is_best_effort=True,
        duration=lease.owed + (0 if is_active else lease.end - lease.start),
        owed=0,
        not_before=0 if is_active else lease.start,
        preemptions=lease.preemptions + 1,
    )
    draft.put(queued, "preempt", "a reservation needs its room")


def finish(draft: Draft, lease: Lease) -> Lease:
    """Its owner is done with it."""
    done = replace(lease, owed=0, at_risk=None)
    if lease.state == "active":
        end = max(draft.now, lease.start or 0)
        return draft.put(replace(done, state="ended", end=end), "end", "it was ended early")
    if lease.preemptions and not lease.not_before:
        return draft.put(replace(done.unbooked(), state="ended"), "end", "it was ended early")
    gone = done.unbooked() if lease.state == "queued" else done
    return draft.put(replace(gone, state="cancelled"), "cancel")


def flag(draft: Draft, lease: Lease, risk: str | None) -> Lease:
    is_news = risk and not lease.at_risk
    return draft.put(replace(lease, at_risk=risk), "at_risk" if is_news else None, risk)


@contextlib.contextmanager
def on_its_own(draft: Draft, lease: Lease) -> Iterator[None]:
    """One lease's broken plugin or outdated request must not hold up the others."""
    try:
        yield
    except SchedulerError as problem:
        flag(draft, draft.get(lease.id) or lease, f"{UNPLANNABLE}: {problem}")
