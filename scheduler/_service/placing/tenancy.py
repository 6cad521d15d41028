"""What a tenant's request may say, and how much of that is believed."""

from scheduler._model.flavor import Flavor
from scheduler._model.request import Request, Sees
from scheduler._service.access import GATEWAY_LEASE
from scheduler._service.redaction import Redaction
from scheduler._service.registry import Call
from scheduler.errors import Conflict, Forbidden


def from_tenant(call: Call, request: Request) -> Request:
    access = call.access
    if any(member.uuid.startswith("@") for member in request.instances or ()):
        access.require(GATEWAY_LEASE, "an instance id that starts with @")
    if not access.sees_hosts:
        _check_unlisted(call, request)
    if access.is_end_user:
        if request.mirrored:
            raise Forbidden("request.mirrored: is for a gateway")
        request = _with_catalogue_names(call, request)
    return request


def sight_of(call: Call, request: Request) -> Sees:
    names_instances = request.hints or (request.group and request.group.members)
    if not (names_instances and call.access.is_tenant):
        return "all"
    # A gateway or a conductor names instances that were there before the scheduler was.
    return "own" if call.access.is_end_user else "unowned"


def check_names_no_host(call: Call, request: Request) -> None:
    if not call.access.sees_hosts and Redaction(call.core).is_probed_by(request):
        call.access.let_name_hosts()


def _check_unlisted(call: Call, request: Request) -> None:
    """A claim under the id of a stranger that a host lists would explain that one's use away."""
    replica = call.core.replica
    with call.core.lock:
        lease = replica.book.leases.get(request.lease or "")
        # A lease's own ids were checked when it was made.
        booked = lease.members if lease and call.access.acts_for(lease.project_id) else ()
        for uuid in sorted({member.uuid for member in request.instances or ()}.difference(booked)):
            hosts = map(replica.host, replica.table.hosts_of(uuid))
            if not replica.claims_of(uuid) and any(uuid in host.unclaimed() for host in hosts):
                raise Conflict(f"instance {uuid!r}: that id is in use")


def _with_catalogue_names(call: Call, request: Request) -> Request:
    """Hosts are kept for a flavor by its name, so that counts only for the catalogue's own."""
    catalogue = call.core.replica.policy.flavors

    def believed(given: Flavor | str | None) -> Flavor | str | None:
        flavor = catalogue.get(given) if isinstance(given, str) else given
        if not (flavor and flavor.name):
            return given
        # A query replaces the flavor's amounts.
        is_theirs = request.query is None and flavor == catalogue.get(flavor.name)
        return given if is_theirs else flavor.model_copy(update={"name": None})

    members = request.instances and tuple(
        member.model_copy(update={"flavor": believed(member.flavor)})
        for member in request.instances
    )
    return request.model_copy(update={"flavor": believed(request.flavor), "instances": members})
