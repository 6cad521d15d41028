"""A made-up fleet that keeps moving, for the dashboard to show."""

import contextlib
import itertools
import random
import threading

from scheduler._client import Client, Json
from scheduler.errors import Conflict, NoValidHost

#: Short, so that a visitor sees hosts go down and leases end.
OPTIONS: Json = {"host_timeout": 15, "lease_notice": 5, "max_decisions": 5000}

_STEP_S = 0.3
_HOSTS_IN_A_RACK = 24
#: Only these broadcast, and so only these fail. The rest are declared.
_MOST_REPORTING = 12
_MOST_SEEDED = 3000
_MOST_LEASES = 7
_PROJECTS = ("vision", "speech", "search", "physics")
_FLAVORS: dict[str, Json] = {
    "m1.large": {"vcpus": 16, "memory_mb": 65_536},
    "g1.share": {"vcpus": 2, "memory_mb": 16_384, "extra_specs": {"resources:PGPU": "0.25"}},
    "g1.small": {"vcpus": 8, "memory_mb": 65_536, "extra_specs": {"gpus": 1}},
    "g1.large": {"vcpus": 32, "memory_mb": 262_144, "extra_specs": {"gpus": 4}},
    "g1.whole": {"vcpus": 96, "memory_mb": 786_432, "extra_specs": {"gpus": 8}},
}
_SHARES = (8, 2, 5, 4, 2)


class LoadGenerator:
    def __init__(self, client: Client, host_count: int) -> None:
        self._client, self._random = client, random.Random(0)
        self._numbers = itertools.count(1)
        self._running: list[str] = []
        self._target_count = min(_MOST_SEEDED, 3 * host_count // 2)
        hosts = list(map(_host, range(host_count)))
        self._reporting = hosts[:: max(7, host_count // _MOST_REPORTING | 1)][:_MOST_REPORTING]
        client.apply(_fleet(hosts))
        for _ in range(self._target_count):
            self._start_one()
        for _ in range(_MOST_LEASES):
            self._create_lease()

    def run(self, stop: threading.Event) -> None:
        for step in itertools.count():
            self._start_one()
            while len(self._running) > self._target_count:
                self._client.release(self._running.pop(self._random.randrange(self._target_count)))
            self._report(step)
            if step % 10 == 0 and len(self._client.list_leases()) < _MOST_LEASES:
                self._create_lease()
            if stop.wait(_STEP_S):
                return

    def _start_one(self) -> None:
        (flavor,) = self._random.choices(list(_FLAVORS), _SHARES)
        name = f"vm-{next(self._numbers)}"
        request: Json = {"flavor": flavor, "instances": [{"uuid": name}]}
        if self._random.random() < 0.1:
            request["flavor"] = {"name": "g2.huge", "vcpus": 8, "extra_specs": {"gpus": 16}}
        with contextlib.suppress(NoValidHost, Conflict):
            self._client.select_destinations(request | {"project_id": self._project()})
            self._client.confirm(name)
            self._running.append(name)

    def _create_lease(self) -> None:
        start = self._random.choice(["now", "best-effort", "+2m", "+5m", "+9m"])
        request = {"flavor": "g1.large", "count": self._random.randint(1, 4)}
        project, minutes = self._project(), self._random.randint(2, 8)
        with contextlib.suppress(NoValidHost):
            name = f"{project}-{next(self._numbers)}"
            request["project_id"] = project
            self._client.create_lease(request, start, f"{minutes}m", id=name)

    def _report(self, step: int) -> None:
        """One host reports. At any time one is silent and one has lost a GPU, by turns."""
        turn, count = step // 200, len(self._reporting)
        place = (step - turn) % count
        report = self._reporting[step % count]
        if place == 0 and "children" in report:
            report = _with_a_fault(report)
        if place != 1 or step < count:
            self._client.update_capabilities(report)

    def _project(self) -> str:
        return self._random.choice(_PROJECTS)


def _fleet(hosts: list[Json]) -> Json:
    gpus_only = {"stack": "gpu-packing", "accepts": {"extra_specs": {"gpus": "*"}}}
    return {
        "hosts": hosts,
        "flavors": _FLAVORS,
        "aggregates": {
            "h100": {"hosts": ["h100-*"], **gpus_only},
            "a100": {"hosts": ["a100-*"], **gpus_only},
        },
        "disabled": {host["name"]: "fan repair" for host in hosts[30::150]},
    }


def _host(number: int) -> Json:
    rack = number // _HOSTS_IN_A_RACK
    kind = ("h100", "a100", "cpu")[rack % 3]
    host = {
        "name": f"{kind}-{number:04}",
        "topology": {"zone": f"z{1 + rack % 2}", "rack": f"r{1 + rack:02}"},
        "capabilities": {"cpu_arch": "x86_64"} | ({} if kind == "cpu" else {"gpu_model": kind}),
    }
    if kind == "cpu":
        return host | {"inventory": {"VCPU": 64, "MEMORY_MB": 262_144}}
    card = {"inventory": {"PGPU": {"total": 1, "step_size": 0.001}}}
    sockets = [
        {
            "name": f"numa{socket}",
            "inventory": {"VCPU": 64, "MEMORY_MB": 524_288},
            "children": [{"name": f"gpu{4 * socket + n}", **card} for n in range(4)],
        }
        for socket in range(2)
    ]
    return host | {"children": sockets}


def _with_a_fault(report: Json) -> Json:
    first, second = report["children"]
    failed, *others = first["children"]
    first = first | {"children": [failed | {"fault": "fell off the bus"}, *others]}
    return report | {"children": [first, second]}
