"""The fleet and the requests of every side, and the audit of what it made of them."""

from collections import defaultdict
from typing import NamedTuple

from tools.benchmarks.bench import check

CALLERS = 8
HOST_CPUS, HOST_MEMORY_MB, REQUEST_CPUS = 64, 262_144, 2


class Host(NamedTuple):
    name: str
    gpus: int
    labels: dict[str, str]


class Request(NamedTuple):
    name: str
    memory_mb: int
    gpus: int
    pool: str


def make_host(n: int) -> Host:
    return Host(f"host{n}", n % 9, {"pool": "ab"[n % 2], "disk": "ssd" if n % 5 else "hdd"})


def make_request(n: int) -> Request:
    """Its label passes half of the hosts. Every fourth asks for a GPU."""
    return Request(f"request-{n:07}", 512 + n * 7919 % 7680, int(n % 4 == 0), "ab"[n // 4 % 2])


def audit(hosts: list[Host], asked: list[Request], placed: list[tuple[str, str]]) -> None:
    """Each request is placed once, on a host with its label, and no host is overfull."""
    is_complete = sorted(name for name, _ in placed) == sorted(r.name for r in asked)
    check(is_complete, "not every request was placed once")
    requests, guests = {request.name: request for request in asked}, defaultdict(list)
    for name, where in placed:
        guests[where].append(requests[name])
    by_name = {host.name: host for host in hosts}
    for name, some in guests.items():
        host = by_name[name]
        check(all(r.pool == host.labels["pool"] for r in some), f"{name} has the wrong label")
        check(len(some) * REQUEST_CPUS <= HOST_CPUS, f"{name} has too few CPUs")
        check(sum(r.memory_mb for r in some) <= HOST_MEMORY_MB, f"{name} has too little memory")
        check(sum(r.gpus for r in some) <= host.gpus, f"{name} has too few GPUs")
