"""What a worker costs while nobody calls."""

import time

import psutil

from tools.benchmarks.bench import Bench, check
from tools.benchmarks.deployment import Deployment, idle_shares
from tools.benchmarks.results import Figure

_HOSTS_IN_EACH = 5


def idle(bench: Bench) -> None:
    """An idle worker, with 1,000 hosts in one aggregate and in 200"""
    many = bench.scaled(200, least=2)
    _serve(bench, 1, many * _HOSTS_IN_EACH)
    _serve(bench, many, _HOSTS_IN_EACH)


def _serve(bench: Bench, count: int, hosts_in_each: int) -> None:
    ours = Deployment(bench, bench.new_ledger())
    members = {f"a{n}": [f"a{n}-{m}" for m in range(hosts_in_each)] for n in range(count)}
    ours.seed(
        {
            "aggregates": {name: {"hosts": [f"{name}-*"], "stack": "default"} for name in members},
            "hosts": [
                {"name": name, "inventory": {"VCPU": 8}}
                for hosts in members.values()
                for name in hosts
            ],
        }
    )
    began = time.monotonic()
    worker = ours.worker()
    started_in = time.monotonic() - began
    for name, hosts in members.items():
        # A `Client` would turn to the common topic, if nobody listened on the aggregate's.
        check(ours.consumers(f"scheduler.{name}"), f"nobody listens for {name}")
        answer = ours.client.select_destinations({"flavor": {"vcpus": 1}, "aggregate": name})
        check(answer["selections"][0]["host"] in hosts, f"{name} answers with another's host")
    share, process = idle_shares(bench, worker=worker.pid)["worker"], psutil.Process(worker.pid)

    what = f"A worker of {count} aggregates" if count > 1 else "A worker of one aggregate"
    bench.row(f"{what}: its share of a core when idle", Figure(share, "share"), under=0.02)
    bench.row(f"{what}: its start", Figure(started_in))
    bench.row(f"{what}: its threads", Figure(process.num_threads(), "count"))
    bench.row(f"{what}: its memory", Figure(process.memory_info().rss, "bytes"))
    worker.kill()
