"""Lets a lease go on past its end: because its owner asks, or because its evictor has gone."""

import bisect
import contextlib
from dataclasses import replace

from scheduler._engine.choosing.placement import check_is_final
from scheduler._engine.choosing.placing import plan
from scheduler._leases.planner import Planner
from scheduler._leases.soundness import against_groups, kept_for_others, without_room
from scheduler._model.lease import Lease
from scheduler.errors import SchedulerError


def extend(planner: Planner, lease: Lease, more: int, token: str | None) -> str | None:
    """Return why not, if it cannot be."""
    assert lease.duration is not None
    draft, longer = planner.draft, replace(lease, duration=lease.duration + more, extended_by=token)
    if lease.state == "queued" or lease.end is None:
        draft.put(longer.unbooked())
    elif lease.owed:
        draft.put(replace(longer, owed=lease.owed + more))
    else:
        longer = replace(longer, end=lease.end + more, is_noticed=False)
        if not (objection := _objection(planner, lease, lease.end + more)):
            draft.put(longer)
        elif lease.state == "reserved" and isinstance(moved := planner.rehoused(longer, ()), Lease):
            draft.put(moved, "move", "it was extended")
        else:
            return objection
    return None


def reprieve(planner: Planner, victim: Lease) -> None:
    """Give it back as much of its time as no reservation needs now."""
    draft, end = planner.draft, victim.end
    if end is None or victim.is_noticed:
        return
    # They have only moved into the gap that the eviction left.
    queued = draft.queued_with_holds()
    regained = 0
    with draft.without(queued), contextlib.suppress(SchedulerError):
        if not _objection(planner, victim, end + 1):
            ends = [*draft.calendar.starts_between(end, end + victim.owed), end + victim.owed]
            fit = bisect.bisect(ends, False, key=lambda at: bool(_objection(planner, victim, at)))
            regained = ends[fit - 1] - end if fit else 0
    if regained:
        draft.put(replace(victim, end=end + regained, owed=victim.owed - regained))
        draft.displace(queued, by=victim.id)


def _objection(planner: Planner, lease: Lease, until: int) -> str | None:
    """Why it could not keep the very same room, and its instances, from its end `until` then."""
    draft, calendar = planner.draft, planner.draft.calendar
    holds, inside = lease.claims(), draft.inside(lease)
    # Whole hosts come with no share of any pool, so their instances have drawn their own.
    pooled = [claim.without_pool(claim.host) for claim in inside if lease.private and claim.pools]
    with draft.without([lease]), contextlib.ExitStack() as staying:
        table = calendar.during(lease.until, until)
        causes = without_room(table, holds, None) | without_room(table, pooled, None)
        if causes := causes or against_groups(table, [*holds, *inside]):
            return min(causes.values())
        search, instances = planner.search(lease, table)
        if lease.private:
            return min(kept_for_others(table, instances[0], holds).values(), default=None)
        by_uuid = {instance.uuid: instance for instance in instances}
        for hold in holds:
            # It keeps a host that has left its aggregate.
            there = replace(search, scope=table.named([hold.host]))
            if refusal := plan(there, [by_uuid[hold.instance_uuid]], 0).refusal:
                check_is_final(refusal.funnel, refusal.text)
                return refusal.text
            staying.enter_context(calendar.supposing([replace(hold, ends_at=until)]))
            calendar.during(lease.until, until)
    return None
