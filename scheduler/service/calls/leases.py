"""The calls on leases, and on their events."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from scheduler.errors import Conflict, Forbidden, InvalidRequest, NoValidHost
from scheduler.leases import steps
from scheduler.leases.book import Book
from scheduler.leases.planner import Planner
from scheduler.model.amounts import MAX_AMOUNT
from scheduler.model.lease import LIVE, Lease, State
from scheduler.model.parsing import Limit, Name, NotBoolean
from scheduler.model.request import Request, new_id
from scheduler.service.access import ANY_PROJECT, ANYONE, LEASE_PRIORITY
from scheduler.service.booking import Terms, book
from scheduler.service.drawing import own_lease
from scheduler.service.lease_views import event_view, lease_view
from scheduler.service.orders import as_meant
from scheduler.service.registry import Call, declare
from scheduler.service.times import Duration, iso_time
from scheduler.service.views import Json

# It has no slash, so a hold's id, which joins it to an instance's, is never ambiguous.
LeaseId = Annotated[Name, Field(pattern="^[A-Za-z0-9_.:-]{1,64}$")]
Priority = Annotated[int, Field(ge=-MAX_AMOUNT, le=MAX_AMOUNT), NotBoolean]
Cursor = Annotated[int, Field(ge=0, lt=2**63), NotBoolean]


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
    if priority > 0:
        call.access.require(LEASE_PRIORITY, "a priority above 0")
    terms = Terms(
        id=id or new_id(),
        start=start.strip(),
        duration=duration,
        preemptible=preemptible,
        priority=priority,
    )
    return shown(call, book(call, as_meant(call, request), terms))


@declare(ANYONE)
def get_lease(call: Call, id: Name) -> Json:
    with call.core.lock:
        return _views(call.core.replica.book, [own_lease(call, id)])[0]


@declare(ANYONE)
def list_leases(
    call: Call,
    state: State | None = None,
    project_id: Name | None = None,
    aggregate: Name | None = None,
    finished: Limit | None = None,
) -> list[Json]:
    """Those that are live or overstayed, and the last few that have `finished`."""
    replica, project_id = call.core.replica, _visible_project(call, project_id)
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
        return _views(replica.book, sorted(wanted, key=lambda lease: lease.arrival))


@declare(ANYONE)
def extend_lease(call: Call, id: Name, duration: Duration, token: Name | None = None) -> Json:
    """A call with the `token` of the last extension is a repeat of it."""

    def extend(planner: Planner, lease: Lease) -> None:
        if not token or token != lease.extended_by:
            planner.draft.put(replace(_extended(planner, lease, duration), extended_by=token))

    if theirs := elsewhere(call, id, "extend_lease", id=id, duration=duration, token=token):
        return theirs
    if not changed(call, id, extend):
        raise Conflict(f"lease {id!r} has finished")
    return shown(call, id)


@declare(ANYONE)
def end_lease(call: Call, id: Name) -> Json:
    """One that has not started is cancelled."""
    changed(call, id, lambda planner, lease: steps.finish(planner.draft, lease))
    return shown(call, id)


@declare(ANYONE)
def cancel_lease(call: Call, id: Name) -> Json:
    """An active one is ended."""
    return end_lease(call, id)


@declare(ANYONE)
def list_events(
    call: Call, after: Cursor = 0, limit: Limit = 1000, lease_id: Name | None = None
) -> list[Json]:
    project_id = _visible_project(call, None)
    with call.core.lock, call.core.replica.ledger.session() as session:
        events = session.events.after(after, limit, lease_id, project_id)
    return [event_view(*numbered) for numbered in events.items()]


def shown(call: Call, lease_id: str) -> Json:
    """The lease after a change, which another worker may have made."""
    with call.core.lock:
        call.core.replica.catch_up()
    return get_lease(call, lease_id)


def changed(call: Call, lease_id: str, change: Callable[[Planner, Lease], object]) -> bool:
    """False if the lease has finished."""

    def work(planner: Planner) -> bool:
        lease = planner.draft.get(lease_id)
        if is_live := bool(lease and lease.is_live):
            assert lease
            change(planner, lease)
        return is_live

    with call.core.lock:
        own_lease(call, lease_id)
        return call.change_leases(work)


def elsewhere(call: Call, lease_id: str, method: str, /, **arguments: object) -> Json | None:
    """The call's answer from a worker that has the lease's stack, if this one has not."""
    with call.core.lock:
        lease = own_lease(call, lease_id)
    if not lease.is_live or call.core.serves(lease.aggregate):
        return None
    return dict(call.forward(lease.aggregate, method, **arguments))


def _extended(planner: Planner, lease: Lease, more: int) -> Lease:
    if lease.duration is None:
        raise Conflict(f"lease {lease.id!r} has no end")
    longer = replace(lease, duration=lease.duration + more)
    if lease.state == "queued" or lease.end is None:
        return longer.unbooked()
    if lease.owed:
        return replace(longer, owed=lease.owed + more)
    longer = replace(longer, end=lease.end + more, is_noticed=False)
    if not (objection := planner.objection_to_staying(lease, lease.end + more)):
        return longer
    if lease.state == "reserved" and isinstance(moved := planner.rehoused(longer, ()), Lease):
        return planner.draft.put(moved, "move", "it was extended")
    raise NoValidHost(f"it cannot go on until {iso_time(lease.end + more)}: {objection}")


def _visible_project(call: Call, asked: str | None) -> str | None:
    if call.access.allows(ANY_PROJECT):
        return asked
    if not call.access.acts_for(project_id := asked or call.context.project_id):
        raise Forbidden("the caller may act only for its own project")
    return project_id


def _views(book: Book, leases: list[Lease]) -> list[Json]:
    positions, lengths = {}, Counter[str]()
    if any(lease.state == "queued" for lease in leases):
        for queued in sorted(map(book.leases.__getitem__, book.queued), key=lambda one: one.turn):
            lengths[queued.aggregate] += 1
            positions[queued.id] = lengths[queued.aggregate]
    return [
        lease_view(lease, book.instances(lease.id)) | {"position": positions.get(lease.id)}
        for lease in leases
    ]
