"""Shows users the levels and domains that a group or a hint can name."""

from scheduler._engine.fleet.topology import levels_of, names_hosts
from scheduler._service.access import ANYONE
from scheduler._service.registry import Call, declare
from scheduler._service.views import Json


@declare(ANYONE, reads=True)
def list_topology(call: Call) -> list[Json]:
    with call.core.lock:
        table = call.core.replica.table
        hosts = [host for host in table.hosts if host.shares_with is None]
        levels, nested = levels_of(hosts, table.hierarchy), table.hierarchy
        if not call.access.sees_hosts:
            levels = [level for level in levels if not names_hosts(table, level)]
        places = [[(at, h.topology[at]) for at in levels if at in h.topology] for h in hosts]
    # A level outside the hierarchy cuts across it, so its domains stand beside the top ones.
    paths = [[step for step in place if step[0] in nested] for place in places]
    paths += [[step] for place in places for step in place if step[0] not in nested]
    return _domains(paths, levels)


def _domains(paths: list[list[tuple[str, str]]], levels: list[str]) -> list[Json]:
    below: dict[tuple[str, str], list[list[tuple[str, str]]]] = {}
    for first, *rest in filter(None, paths):
        below.setdefault(first, []).append(rest)
    return [
        {"level": level, "name": name, "host_count": len(some), "children": _domains(some, levels)}
        for (level, name), some in sorted(
            below.items(), key=lambda d: (levels.index(d[0][0]), d[0])
        )
    ]
