"""The calls on hosts."""

from typing import Any

from scheduler.engine.host import Host
from scheduler.errors import NotFound
from scheduler.model.parsing import Name, suggest
from scheduler.service.registry import Call, declare
from scheduler.service.views import Json, host_detail, host_summary


@declare(operators_only=True)
def get_host(call: Call, name: Name) -> Json:
    with call.core.lock:
        return host_detail(call.core.replica.table, named_host(call, name))


@declare(operators_only=True)
def list_hosts(call: Call) -> list[Json]:
    with call.core.lock:
        table = call.core.replica.table
        return [host_summary(table, host) for host in sorted(table.hosts, key=lambda h: h.name)]


@declare(operators_only=True)
def update_capabilities(call: Call, report: Any) -> None:
    parsed = call.core.intake.parse(report)
    with call.core.lock:
        call.core.intake.receive([parsed], direct=call.bus is None)


def named_host(call: Call, name: str) -> Host:
    table = call.core.replica.table
    if host := table.get(name):
        return host
    known = [host.name for host in table.hosts] if call.context.is_operator else []
    raise NotFound(f"no host is named {name!r}{suggest(name, known)}")
