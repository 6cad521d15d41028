"""Looks up what a call's argument names. Whatever is not there is `NotFound`."""

from scheduler._engine.choosing.routing import no_aggregate
from scheduler._engine.fleet.host import Host
from scheduler._model.durations import written
from scheduler._model.input.parsing import suggest
from scheduler._model.lease import Lease
from scheduler._model.policy import private_name
from scheduler._service.call import Call
from scheduler.errors import NotFound


def named_host(call: Call, name: str) -> Host:
    table = call.state.table
    if host := table.get(name):
        return host
    known = [host.name for host in table] if call.access.allows("list_hosts") else []
    raise NotFound(f"no host is named {name!r}{suggest(name, known)}")


def named_aggregate(call: Call, name: str, project_id: str | None, field: str | None = None) -> str:
    """The full name of the aggregate that a project means. Another's private one is not found."""
    policy = call.state.policy
    if (full := private_name(name, project_id)) in policy.private:
        name = full
    if name in policy.private and not call.access.acts_for(policy.private[name].project_id):
        raise no_aggregate(policy, name, field)
    return name


def own_lease(call: Call, lease_id: str) -> Lease:
    """Another project's is not found."""
    state = call.state
    if not ((lease := state.lease(lease_id)) and call.access.acts_for(lease.project_id)):
        own = (
            key for key, one in state.book.leases.items() if call.access.acts_for(one.project_id)
        )
        kept = f"; one that has finished is kept for {written(state.settings.lease_retention)}"
        raise NotFound(f"no lease has the id {lease_id!r}{suggest(lease_id, own) or kept}")
    return lease
