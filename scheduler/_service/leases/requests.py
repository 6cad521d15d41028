"""What a request means when it names a lease."""

from typing import Any

from scheduler._leases.inside import not_active
from scheduler._model.input.parsing import parse
from scheduler._model.request import Request, is_for_a_whole_lease
from scheduler._service.leases.owned import own_lease
from scheduler._service.registry import Call
from scheduler.errors import InvalidRequest


def within_lease(call: Call, request: Request, lease_id: str) -> Request:
    """What the request leaves out is as it is in the lease's own."""
    with call.core.lock:
        lease = own_lease(call, lease_id)
    if lease.state != "active":
        raise not_active(lease)
    if request.project_id not in (None, lease.project_id):
        raise InvalidRequest(f"request.project_id: the lease is for {lease.project_id!r}")
    aggregate = lease.private.name if lease.private else lease.aggregate
    if request.aggregate not in (None, aggregate, lease.request.get("aggregate")):
        raise InvalidRequest(f"request.aggregate: the lease is in {aggregate!r}")

    is_whole = is_for_a_whole_lease(dict(request)) and not lease.private
    given = (request if is_whole else request.identified()).to_json()
    # Its hosts are settled, so the lists that narrowed them have done their work.
    unlisted: dict[str, Any] = {"force_hosts": None, "ignore_hosts": None}
    booked = {} if lease.private else lease.request | unlisted
    members = {member["uuid"]: member for member in booked.get("instances", ())}
    if given.keys() & {"flavor", "query"}:
        booked |= {"flavor": None, "query": None, "pci_aliases": None}
        members = {uuid: member | {"flavor": None} for uuid, member in members.items()}
    listed = [members.get(one["uuid"], {}) | one for one in given.get("instances", ())]
    meant = booked | given | {"instances": listed or list(members.values()), "lease": None}
    meant |= {"project_id": lease.project_id, "aggregate": aggregate}
    # Parsed without its lease, it has to be complete.
    whole = parse(Request, meant, lambda problem: InvalidRequest(f"request.{problem}"))
    # A private aggregate is reached like any other.
    return whole if lease.private else whole.model_copy(update={"lease": lease.id})
