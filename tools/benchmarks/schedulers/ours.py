"""One `scheduler worker`, on a throwaway RabbitMQ and PostgreSQL.

A request counts as placed when its answer arrives, which is after its claim was committed.
"""

import time

from scheduler import Client
from tests.support import servers
from tools.benchmarks.bench import Bench, check
from tools.benchmarks.deployment import Deployment, cpu_seconds, declared_ledger
from tools.benchmarks.fleet import Fleet
from tools.benchmarks.local import PATIENT
from tools.benchmarks.schedulers.side import Side
from tools.benchmarks.schedulers.work import (
    CALLERS,
    HOST_CPUS,
    HOST_MEMORY_MB,
    REQUEST_CPUS,
    Host,
    Request,
)
from tools.benchmarks.shapes import Json

#: Requests in a call of `select_many`.
BATCH = 50


class Caller:
    """A process that makes one call after another. Each gives its start, its end and its claims."""

    def __init__(self, url: str) -> None:
        self._client = Client(url)

    def select(self, requests: list[Json]) -> list[Json]:
        return [_call(time.monotonic(), [self._client.select_destinations(r)]) for r in requests]

    def select_many(self, requests: list[Json]) -> list[Json]:
        batches = (requests[n : n + BATCH] for n in range(0, len(requests), BATCH))
        return [_call(time.monotonic(), self._client.select_many(batch)) for batch in batches]


def _call(began: float, answers: list[Json]) -> Json:
    ended = time.monotonic()
    for answer in answers:
        check("error" not in answer, f"a request was not placed: {answer.get('error')}")
    claim_ids = [one["claim_id"] for answer in answers for one in answer["selections"]]
    return {"began": began, "ended": ended, "claim_ids": claim_ids}


class Ours(Side):
    def __init__(self, bench: Bench, hosts: int) -> None:
        super().__init__(hosts)
        database = bench.enter_context(servers.PostgreSQL())
        ledger = declared_ledger(database.new_database(), _SameFleet(self.hosts))
        self._cloud = cloud = Deployment(bench, ledger)
        self._callers = [bench.helper("schedulers.ours:Caller", cloud.url) for _ in range(CALLERS)]
        self._pids = {
            "worker": cloud.worker().pid,
            "RabbitMQ": cloud.broker.process.pid,
            "PostgreSQL": database.process.pid,
        }
        #: Of the requests, by their names.
        self._claim_ids: dict[str, str] = {}

    def one_by_one(self, count: int) -> list[float]:
        return [call["ended"] - call["began"] for call in self._place("select", count, callers=1)]

    def together(self, count: int) -> list[float]:
        return [_span(self._place("select", count))]

    def in_bulk(self, count: int) -> list[float]:
        return [_span(self._place("select_many", count))]

    def cpu_seconds(self) -> dict[str, float]:
        of_servers = {name: cpu_seconds(pid) for name, pid in self._pids.items()}
        return of_servers | {"callers": sum(cpu_seconds(caller.pid) for caller in self._callers)}

    def placed(self) -> list[tuple[str, str]]:
        self._cloud.audit(list(self._claim_ids.values()))
        with Client(connection=self._cloud.ledger, **PATIENT) as newcomer:
            hosts = {claim["claim_id"]: claim["host"] for claim in newcomer.list_claims()}
        check(len(hosts) == len(self._claim_ids), "two requests were answered with one claim")
        return [(name, hosts[claim_id]) for name, claim_id in self._claim_ids.items()]

    def _place(self, method: str, count: int, callers: int = CALLERS) -> list[Json]:
        requests, calls = self.new_requests(count), []
        # In runs, since every eighth request would give two callers all that ask for a GPU.
        shares = [
            requests[count * n // callers : count * (n + 1) // callers] for n in range(callers)
        ]
        for caller, share in zip(self._callers, shares, strict=False):
            caller.begin(method, list(map(_request, share)))
        for caller in self._callers[:callers]:
            calls += caller.answer()
        claim_ids = [claim_id for call in calls for claim_id in call["claim_ids"]]
        self._claim_ids |= zip((request.name for request in requests), claim_ids, strict=True)
        return calls


class _SameFleet(Fleet):
    def __init__(self, hosts: list[Host]) -> None:
        self._hosts = {host.name: host for host in hosts}
        self.names = list(self._hosts)

    def entry(self, name: str) -> Json:
        host, inventory = self._hosts[name], {"VCPU": HOST_CPUS, "MEMORY_MB": HOST_MEMORY_MB}
        inventory |= {"PGPU": host.gpus} if host.gpus else {}
        return {"name": name, "inventory": inventory, "capabilities": host.labels}


def _request(request: Request) -> Json:
    specs = {"capabilities:pool": f"s== {request.pool}"}
    specs |= {"resources:PGPU": str(request.gpus)} if request.gpus else {}
    return {"flavor": {"vcpus": REQUEST_CPUS, "memory_mb": request.memory_mb, "extra_specs": specs}}


def _span(calls: list[Json]) -> float:
    return max(call["ended"] for call in calls) - min(call["began"] for call in calls)
