"""The calls on leases, and on their events."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from scheduler._engine.choosing.routing import check_aggregate
from scheduler._leases import steps
from scheduler._leases.extending import extend
from scheduler._leases.planner import Planner
from scheduler._model.amounts import MAX_AMOUNT
from scheduler._model.durations import Duration
from scheduler._model.input.parsing import Cursor, Limit, Name, NotBoolean
from scheduler._model.lease import HORIZON_S, LIVE, Lease, State
from scheduler._model.request import Request, new_id
from scheduler._service.access import ANYONE, GATEWAY_LEASE, LEASE_PRIORITY
from scheduler._service.leases.booking import Terms, make_lease
from scheduler._service.leases.owned import (
    change_if_live,
    forward_if_unserved,
    own_lease,
    view_after_change,
)
from scheduler._service.leases.refusals import refusal_recorded
from scheduler._service.leases.views import event_view, lease_views
from scheduler._service.naming import named_aggregate
from scheduler._service.placing.admission import admitted
from scheduler._service.registry import Call, declare
from scheduler._service.times import iso_time
from scheduler._service.views import Json
from scheduler.errors import Conflict, InvalidRequest, NoValidHost


def _is_plain(name: str) -> str:
    """With no slash in it, a hold's id, which joins it to an instance's, is never ambiguous."""
    if not re.fullmatch("@[A-Za-z0-9_.:-]{1,63}|[A-Za-z0-9_.:-]{1,64}", name):
        raise ValueError(f"must be up to 64 letters, digits and _.:-, not {name[:70]!r}")
    return name


LeaseId = Annotated[Name, AfterValidator(_is_plain)]
Priority = Annotated[int, Field(ge=-MAX_AMOUNT, le=MAX_AMOUNT), NotBoolean]


@declare(ANYONE)
def create_lease(
    call: Call,
    request: Request,
    start: Name,
    duration: Duration,
    preemptible: bool = False,
    priority: Priority = 0,
    id: LeaseId | None = None,
) -> Json:
    if request.lease:
        raise InvalidRequest("request.lease: a lease cannot be inside another")
    if request.mirrored:
        raise InvalidRequest("request.mirrored: a lease is booked here alone")
    if priority > 0:
        call.access.require(LEASE_PRIORITY, "a priority above 0")
    if id and id.startswith("@"):
        # A gateway ends VMs on the word of such a lease.
        call.access.require(GATEWAY_LEASE, "an id that starts with @")
    terms = Terms(
        id=id or new_id(),
        start=start.strip(),
        duration=duration,
        preemptible=preemptible,
        priority=priority,
    )
    return view_after_change(call, make_lease(call, admitted(call, request), terms))


@declare(ANYONE, reads=True)
def get_lease(call: Call, id: Name) -> Json:
    with call.core.lock:
        return lease_views(call.core.replica.book, [own_lease(call, id)])[0]


@declare(ANYONE, reads=True, paged_by="id")
def list_leases(
    call: Call,
    state: State | None = None,
    project_id: Name | None = None,
    aggregate: Name | None = None,
    finished: Limit | None = None,
    after: Name | None = None,
    limit: Limit | None = None,
) -> list[Json]:
    """Those that are live or overstayed, and the last few that have `finished`."""
    replica, project_id = call.core.replica, call.access.visible_project(project_id)
    aggregate = aggregate and named_aggregate(call, aggregate, project_id)
    if finished is None:
        finished = 0 if state in (None, *LIVE) else 1000
    with call.core.lock:
        past = list(filter(None, map(replica.lease, replica.book.overstayed())))
        if finished:
            with replica.ledger.session() as session:
                past += session.leases.finished(project_id, finished)
        wanted = [
            lease
            for lease in ({lease.id: lease for lease in past} | replica.book.leases).values()
            if state in (None, lease.state) and aggregate in (None, lease.aggregate)
            if project_id in (None, lease.project_id)
        ]
        if aggregate and not wanted:
            check_aggregate(replica.policy, aggregate)
        if after:
            last = _by_arrival(own_lease(call, after))
            wanted = [lease for lease in wanted if _by_arrival(lease) > last]
        return lease_views(replica.book, sorted(wanted, key=_by_arrival)[:limit])


@declare(ANYONE)
def extend_lease(call: Call, id: Name, duration: Duration, token: Name | None = None) -> Json:
    """A call with the `token` of the last extension is a repeat of it."""

    def lengthen(planner: Planner, lease: Lease) -> None:
        if token and token == lease.extended_by:
            return
        if lease.duration is None:
            raise Conflict(f"lease {id!r} has no end")
        if lease.duration + duration > HORIZON_S:
            raise InvalidRequest("duration: the lease must last under 100 years in all")
        if objection := extend(planner, lease, duration, token):
            raise NoValidHost(
                f"it cannot be extended to {iso_time(lease.until + duration)}: {objection}"
            )

    if theirs := forward_if_unserved(
        call, id, "extend_lease", id=id, duration=duration, token=token
    ):
        return dict(theirs)
    with refusal_recorded(call, "extend_lease", id, key=id, duration=duration):
        if not change_if_live(call, id, lengthen):
            raise Conflict(f"lease {id!r} has finished")
    return view_after_change(call, id)


@declare(ANYONE)
def end_lease(call: Call, id: Name) -> Json:
    """One that has not started is cancelled."""
    change_if_live(call, id, lambda planner, lease: steps.finish(planner.draft, lease))
    return view_after_change(call, id)


@declare(ANYONE)
def cancel_lease(call: Call, id: Name) -> Json:
    """Whoever withdraws a lease does not mean to cut off one that has started meanwhile."""

    def cancel(planner: Planner, lease: Lease) -> None:
        if lease.state == "active":
            raise Conflict(f"lease {id!r} has started: to give up its room, end it")
        steps.finish(planner.draft, lease)

    change_if_live(call, id, cancel)
    return view_after_change(call, id)


@declare(ANYONE, reads=True, paged_by="cursor")
def list_lease_events(
    call: Call, lease_id: Name | None = None, after: Cursor = 0, limit: Limit = 1000
) -> list[Json]:
    project_id = call.access.visible_project(None)
    with call.core.lock:
        if lease_id:
            own_lease(call, lease_id)
        with call.core.replica.ledger.session() as session:
            events = session.events.after(after, limit, lease_id, project_id)
    return [event_view(*numbered) for numbered in events.items()]


def _by_arrival(lease: Lease) -> tuple[int, str]:
    return lease.arrival, lease.id
