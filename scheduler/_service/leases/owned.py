"""Reads and changes one lease on behalf of a caller."""

from collections.abc import Callable
from typing import Any

from scheduler._leases.planner import Planner
from scheduler._model.durations import written
from scheduler._model.input.parsing import suggest
from scheduler._model.lease import Lease
from scheduler._service.leases.views import lease_views
from scheduler._service.registry import Call
from scheduler.errors import NotFound


def own_lease(call: Call, lease_id: str) -> Lease:
    """For use with the service locked, and the ledger not. Another project's is not found."""
    replica = call.core.replica
    if not ((lease := replica.lease(lease_id)) and call.access.acts_for(lease.project_id)):
        own = (
            key for key, one in replica.book.leases.items() if call.access.acts_for(one.project_id)
        )
        kept = f"; one that has finished is kept for {written(replica.settings.lease_retention)}"
        raise NotFound(f"no lease has the id {lease_id!r}{suggest(lease_id, own) or kept}")
    return lease


def view_after_change(call: Call, lease_id: str) -> dict[str, Any]:
    """Another worker may have made the change."""
    with call.core.lock:
        call.core.replica.catch_up()
        return lease_views(call.core.replica.book, [own_lease(call, lease_id)])[0]


def change_if_live(call: Call, lease_id: str, change: Callable[[Planner, Lease], object]) -> bool:
    def work(planner: Planner) -> bool:
        lease = planner.draft.get(lease_id)
        if not (lease and lease.is_live):
            return False
        change(planner, lease)
        return True

    with call.core.lock:
        own_lease(call, lease_id)
        return call.change_leases(work)


def forward_if_unserved(call: Call, lease_id: str, method: str, /, **arguments: object) -> Any:
    """The call's answer from a worker that has the lease's stack, or None if this one has it."""
    with call.core.lock:
        lease = own_lease(call, lease_id)
    if not lease.is_live or call.core.serves(lease.aggregate):
        return None
    return call.forward(lease.aggregate, method, **arguments)
