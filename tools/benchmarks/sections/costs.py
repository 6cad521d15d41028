"""The unit costs from which to size a fleet. Those of reports come from `broadcasts`."""

import os
import threading
from collections import Counter

import sqlalchemy as sa

from tests.support import servers
from tools.benchmarks import shapes
from tools.benchmarks.bench import Bench, check
from tools.benchmarks.callers import Callers, Tally
from tools.benchmarks.deployment import Deployment, Meter, declared_ledger, idle_shares
from tools.benchmarks.fleet import Fleet
from tools.benchmarks.results import Figure
from tools.benchmarks.sections.calls import GPU_SHARE

_SPENDERS = {
    "worker": "Worker CPU for a claim",
    "follower": "CPU for a worker that only follows another's claim",
    "broker": "Broker CPU for a call",
    "database": "PostgreSQL CPU for a claim",
}
_LOG_WRITTEN = sa.text("SELECT pg_current_wal_lsn() - '0/0'")
# A transaction gets its id as it locks the `head` row, and keeps both until it has committed.
_WRITERS = sa.text("""
    SELECT count(*), count(*) FILTER (WHERE query ILIKE '%commit%') FROM pg_stat_activity
    WHERE backend_xid IS NOT NULL AND backend_type = 'client backend'
""")
_SAMPLE_EVERY_S = 0.003


def costs(bench: Bench) -> None:
    """What a claim costs a worker, the other workers, the broker and PostgreSQL"""
    server = bench.enter_context(servers.PostgreSQL())
    fleet = Fleet(shapes.flat, bench.scaled(10_000, least=1000))
    ours = Deployment(bench, declared_ledger(server.new_database(), fleet))
    callers = Callers(bench, 8, "plain", gpu_share=GPU_SHARE)
    ours.seed({"aggregates": {"other": {"stack": "default"}}})
    worker, follower = ours.workers("default", "other")
    engine = sa.create_engine(server.admin_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    database, seconds = bench.enter_context(engine.connect()), bench.scaled(8)

    def claim_for(seconds: float, clients: int) -> Tally:
        ours.serve(callers, tally := Tally(), seconds, only=clients, aggregate="default")
        return tally

    claim_for(1, clients=8)  # in which they connect
    pids = {"worker": worker.pid, "follower": follower.pid}
    pids |= {"broker": ours.broker.process.pid, "database": server.process.pid}
    idle = idle_shares(bench, **pids)
    for clients, whose in ((1, "one client"), (8, "eight clients")):
        meter, log = Meter(**pids), database.scalar(_LOG_WRITTEN)
        claims = len(claim_for(seconds, clients).seconds)
        for name, cpu in meter.beyond(idle).items():
            bench.row(f"{_SPENDERS[name]}, {whose}", Figure(cpu / claims, runs=claims))
        log = float(database.scalar(_LOG_WRITTEN) - log)
        bench.row(f"Write-ahead log for a claim, {whose}", Figure(log / claims, "bytes", claims))

        # Apart from the above, since looking costs the server CPU.
        with _Sampler(database) as sampler:
            rate = claim_for(seconds, clients).rate
        for name, what in (("locked", "The lock is held"), ("committing", "Of that, committing")):
            share = sampler.seen[name] / sampler.seen["samples"]
            bench.row(f"{what}, for a claim, {whose}", Figure(share / rate.value, runs=rate.runs))
        check(sampler.seen["locked"], "no sample found the ledger locked")
    ours.audit()

    ending = ours.client.list_claims()[: bench.scaled(500, least=10)]
    meter = Meter(**pids)
    for claim in ending:
        ours.client.confirm(claim["instance_uuid"])
        ours.client.release(claim["instance_uuid"])
    spent = meter.beyond(idle)
    # Either worker may take these calls.
    spent["workers"] = spent.pop("worker") + spent.pop("follower")
    for name, cpu in spent.items():
        figure = Figure(cpu / len(ending), runs=len(ending))
        bench.row(f"CPU of the {name} to confirm and release a claim, one client", figure)


def disk(bench: Bench) -> None:
    """What the disk takes for a commit, at the least"""
    watch = bench.stopwatch("fsync")
    with (bench.new_folder() / "file").open("wb", buffering=0) as file:
        for _ in range(bench.scaled(500)):
            watch(lambda: (file.write(bytes(4096)), os.fsync(file.fileno())))
    bench.row("This disk: append 4 KB and fsync", watch.median)


class _Sampler(threading.Thread):
    """Counts how often a writer holds the ledger's lock, as the server sees it."""

    def __init__(self, database: sa.Connection) -> None:
        super().__init__()
        self._database, self._is_over = database, threading.Event()
        self.seen: Counter[str] = Counter()

    def __enter__(self) -> "_Sampler":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self.join()

    def run(self) -> None:
        while not self._is_over.wait(_SAMPLE_EVERY_S):
            writers, committing = self._database.execute(_WRITERS).one()
            self.seen.update(samples=1, locked=bool(writers), committing=bool(committing))
