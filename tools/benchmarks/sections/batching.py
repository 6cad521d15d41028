"""Whether callers share commits. On a fast disk it would hardly show, so each commit is slowed."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from scheduler import Client
from scheduler._ledger.databases.connection import Connection
from tests.support import servers
from tools.benchmarks import asks, shapes
from tools.benchmarks.bench import Bench, check
from tools.benchmarks.deployment import declared_ledger
from tools.benchmarks.fleet import Fleet
from tools.benchmarks.local import PATIENT, check_ledger
from tools.benchmarks.results import Figure
from tools.benchmarks.shapes import Json

_DELAY_S = 0.005
_THREADS = 8


def batching(bench: Bench) -> None:
    """Eight threads on one client beside one thread, when a commit takes 5 ms longer"""
    fleet = Fleet(shapes.flat, bench.scaled(1000, least=50))
    ledger = declared_ledger(bench.enter_context(servers.PostgreSQL()).new_database(), fleet)
    client = bench.enter_context(Client(connection=ledger, **PATIENT))
    requests, claim_ids, commits = asks.plain(gpu_share=0), [], []
    commit = Connection.commit

    def slow_commit(connection: Connection) -> None:
        commits.append(None)
        time.sleep(_DELAY_S)
        commit(connection)

    def claim(request: Json) -> str:
        return client.select_destinations(request)["selections"][0]["claim_id"]

    def take_turn(threads: int, each: int) -> tuple[float, int]:
        """Its seconds and its commits."""
        some = list(itertools.islice(requests, threads * each))
        commits.clear()
        with ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            claim_ids.extend(pool.map(claim, some))
            seconds = time.perf_counter() - began
        check(commits, "claims were answered, and no commit was slowed")
        return seconds, len(commits)

    each, rounds = bench.scaled(100, least=5), bench.scaled(5)
    turns: dict[int, list[tuple[float, int]]] = {_THREADS: [], 1: []}
    with mock.patch.object(Connection, "commit", slow_commit):
        take_turn(_THREADS, each=2)  # in which it reads the fleet
        for threads in [*turns] * rounds:
            turns[threads].append(take_turn(threads, each))
    check_ledger(ledger, claim_ids)

    def rate(threads: int) -> Figure:
        count = threads * each * rounds
        return Figure(count / sum(seconds for seconds, _ in turns[threads]), "rate", count)

    what = f"Claims by eight threads, {len(fleet.names):,} hosts, PostgreSQL, 5 ms more to a commit"
    bench.row(what, rate(_THREADS), ("One thread", rate(1)), at_least=5)
    shared = sum(count for _, count in turns[_THREADS])
    bench.row("Their claims to a commit", Figure(rate(_THREADS).runs / shared, "count", shared))
