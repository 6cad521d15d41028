"""Looks up what a call's argument names. Whatever is not there is `NotFound`."""

from scheduler._engine.choosing.routing import no_aggregate
from scheduler._engine.fleet.host import Host
from scheduler._model.input.parsing import suggest
from scheduler._service.registry import Call
from scheduler.errors import NotFound


def named_host(call: Call, name: str) -> Host:
    table = call.core.replica.table
    if host := table.get(name):
        return host
    known = [host.name for host in table.hosts] if call.access.allows("list_hosts") else []
    raise NotFound(f"no host is named {name!r}{suggest(name, known)}")


def private_name(name: str, project_id: str | None) -> str:
    """What a tenant's private aggregate is called, so that it can take no other's name."""
    return name if name.endswith(f"@{project_id}") else f"{name}@{project_id}"


def named_aggregate(call: Call, name: str, project_id: str | None, field: str | None = None) -> str:
    """The full name of the aggregate that a project means. Another's private one is not found."""
    policy = call.core.replica.policy
    if (full := private_name(name, project_id)) in policy.private:
        name = full
    if name in policy.private and not call.access.acts_for(policy.private[name].project_id):
        raise no_aggregate(policy, name, field)
    return name
