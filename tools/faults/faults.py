"""The faults. Each is dealt on entering its context, and healed on leaving it."""

import contextlib
import itertools
import random
import signal
import threading
import time
from collections.abc import Iterator

import psutil

from tests.support.servers import Server
from tests.support.waiting import wait_until
from tools.faults import fleet
from tools.faults.cloud import Cloud, Daemon, Worker
from tools.faults.recorder import Recorder
from tools.faults.tenant import sing

Fault = Iterator[str]

#: A round has one of these,
BLOWS = (
    "kill-worker",
    "kill-worker-after-commit",
    "kill-all-workers",
    "freeze-worker",
    "freeze-worker-with-lock",
    "crash-broker",
    "freeze-broker",
    "crash-database",
    "freeze-database",
)
#: and at the same time one of these.
NUISANCES = ("mangle-broadcasts", "skew-clock", "change-policy", "kill-agent")

_SKEWS_S = (-3600, -30, -5, 5, 30, 3600)
_BETWEEN_EDITIONS_S = 0.1


class Faults:
    """Each method yields what it has hit."""

    def __init__(self, cloud: Cloud, recorder: Recorder, draw: random.Random) -> None:
        self._cloud, self._recorder, self._draw = cloud, recorder, draw
        self._editions = itertools.count(2)
        self._songs = (f"probe-{number}" for number in itertools.count())

    def deal(self, name: str) -> contextlib.AbstractContextManager[str]:
        return contextlib.contextmanager(getattr(self, name.replace("-", "_")))()

    def stops_service(self, name: str) -> bool:
        """Whether no scheduler could answer meanwhile. Nobody can take SQLite's lock away."""
        if name.startswith("freeze-worker"):
            return not self._cloud.database
        return name.endswith(("all-workers", "broker", "database"))

    def kill_worker(self) -> Fault:
        yield from _while_dead(self._worker())

    def kill_worker_after_commit(self) -> Fault:
        worker = self._worker()
        process, worker.process = worker.process, None
        worker.knobs.dies_after_commit = True
        try:
            process.wait(30)
        finally:
            process.kill()
        yield from _while_dead(worker)

    def kill_all_workers(self) -> Fault:
        yield from _while_dead(*self._cloud.workers)

    def freeze_worker(self) -> Fault:
        worker = self._worker()
        worker.process.send_signal(signal.SIGSTOP)
        yield from self._while_frozen(worker)

    def freeze_worker_with_lock(self) -> Fault:
        worker = self._worker()
        worker.knobs.freezes_before_commit = True
        yield from self._while_frozen(worker)

    def crash_broker(self) -> Fault:
        yield from _while_crashed(self._cloud.broker)

    def freeze_broker(self) -> Fault:
        yield from _while_stopped(self._cloud.broker)

    def crash_database(self) -> Fault:
        yield from _while_crashed(self._cloud.database)

    def freeze_database(self) -> Fault:
        yield from _while_stopped(self._cloud.database)

    def mangle_broadcasts(self) -> Fault:
        workers = self._cloud.workers
        hit = self._draw.sample(workers, self._draw.randint(1, len(workers)))
        for worker in hit:
            worker.knobs.mangles_broadcasts = True
        yield _names(*hit)
        for worker in hit:
            worker.knobs.mangles_broadcasts = False

    def skew_clock(self) -> Fault:
        hit = self._draw.sample(self._cloud.workers, 2)
        for worker in hit:
            worker.knobs.skew = self._draw.choice(_SKEWS_S)
        yield ", ".join(f"{worker.name} by {worker.knobs.skew:+g} s" for worker in hit)
        for worker in hit:
            worker.knobs.skew = 0

    def change_policy(self) -> Fault:
        healed = threading.Event()

        def keep_changing() -> None:
            while not healed.wait(_BETWEEN_EDITIONS_S):
                policy = fleet.policy(self._cloud.hosts, next(self._editions))
                self._recorder.call("apply", fleet=policy, prune=True)

        changing = threading.Thread(target=keep_changing, daemon=True)
        changing.start()
        yield "over and over"
        healed.set()
        changing.join()

    def kill_agent(self) -> Fault:
        yield from _while_dead(self._draw.choice(self._cloud.agents))

    def _worker(self) -> Worker:
        return self._draw.choice(self._cloud.workers)

    def _while_frozen(self, worker: Worker) -> Fault:
        process = psutil.Process(worker.process.pid)
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield worker.name
        if self._cloud.database:
            # The others must get on without it, and it must wake to a world that has moved on.
            sing(self._recorder, next(self._songs))
            time.sleep(1)
        process.resume()


def _while_dead(*daemons: Daemon) -> Fault:
    for daemon in daemons:
        daemon.kill()
    yield _names(*daemons)
    for daemon in daemons:
        daemon.start()


def _while_crashed(server: Server) -> Fault:
    _signal_all(server, signal.SIGKILL)
    server.process.wait()
    yield type(server).__name__
    server.start()


def _while_stopped(server: Server) -> Fault:
    _signal_all(server, signal.SIGSTOP)
    try:
        yield type(server).__name__
    finally:
        _signal_all(server, signal.SIGCONT)  # or it could never be shut down


def _signal_all(server: Server, number: int) -> None:
    parent = psutil.Process(server.process.pid)
    parent.suspend()  # so that it starts no more children
    for process in (*parent.children(recursive=True), parent):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _names(*daemons: Daemon) -> str:
    return ", ".join(sorted(daemon.name for daemon in daemons))
