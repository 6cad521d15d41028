"""Looks up what a call's argument names. Whatever is not there is `NotFound`."""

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
