"""Ten times the fleet. Each ledger is served by a fresh process, so its memory is its own."""

import re
import time
from pathlib import Path

from scheduler import Client
from scheduler._service import service as service  # or the first start would include its import
from tools.benchmarks import asks, shapes
from tools.benchmarks.bench import Bench, check
from tools.benchmarks.local import PATIENT, REPORTS_BEFORE_A_CALL
from tools.benchmarks.remote import Remote
from tools.benchmarks.results import Figure, median
from tools.benchmarks.settled import SettledFleet
from tools.benchmarks.shapes import Json
from tools.benchmarks.storage import row_counts

_CLAIMS_ON_A_HOST = 5
_CALLS_IN_A_ROUND = 40


class Restarted:
    """The far side of a `_Side`."""

    def start(self, ledger: str, request: Json) -> float:
        began = time.perf_counter()
        self._client = Client(connection=ledger, **PATIENT)
        self._client.select_destinations(request)
        return time.perf_counter() - began

    def select(self, calls: list[tuple[list[Json], Json]]) -> list[float]:
        seconds = []
        for reports, request in calls:
            for report in reports:
                self._client.update_capabilities(report)
            began = time.perf_counter()
            self._client.select_destinations(request)
            seconds.append(time.perf_counter() - began)
        return seconds

    def peak_memory(self) -> int:
        # `ru_maxrss` would include that of the parent.
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class _Side:
    def __init__(self, bench: Bench, hosts: int, has_trees: bool = False) -> None:
        shape = shapes.two_sockets if has_trees else shapes.flat
        running = asks.on_one_socket(gpus=1) if has_trees else asks.plain(gpu_share=0)
        self.fleet = SettledFleet(bench, shape, hosts, running, _CLAIMS_ON_A_HOST)
        self.name = f"{hosts:,} hosts and {hosts * _CLAIMS_ON_A_HOST:,} claims"
        self.starts: list[float] = []
        self.calls: list[float] = []
        self._bench, self._requests = bench, running if has_trees else asks.plain()
        self.process: Remote | None = None

    def restart(self) -> None:
        if self.process:
            self.process.close()
        self.process = self._bench.helper("sections.growth:Restarted")
        self.starts.append(self.process.start(self.fleet.ledger, next(self._requests)))

    def call(self, times: int) -> None:
        news = (self.fleet.news(REPORTS_BEFORE_A_CALL) for _ in range(times))
        self.calls += self.process.select([(reports, next(self._requests)) for reports in news])

    def audit(self) -> None:
        expected = len(self.fleet.names) * _CLAIMS_ON_A_HOST + len(self.starts) + len(self.calls)
        held = row_counts(self.fleet.ledger)["claims"]
        check(held == expected, f"the ledger holds {held:,} claims, and not {expected:,}")


def growth(bench: Bench) -> None:
    """100,000 hosts and 500,000 claims, beside a tenth of that"""
    small, large = (_Side(bench, n * bench.scaled(10_000, least=20)) for n in (1, 10))
    for side in [small, large] * bench.scaled(2) + [small]:
        side.restart()
    for side in [small, large] * bench.scaled(10):
        side.call(bench.scaled(_CALLS_IN_A_ROUND, least=3))
    peaks = [Figure(side.process.peak_memory(), "bytes") for side in (small, large)]
    for side in (small, large):
        side.audit()
    for what, ours, beside in (
        ("Choose and claim", large.calls, small.calls),
        ("The first claim after a restart", large.starts, small.starts),
    ):
        bench.row(f"{what}, {large.name}", median(ours), (small.name, median(beside)), at_most=12)
    bench.row(f"Peak memory in process, {large.name}", peaks[1], (small.name, peaks[0]), under=2e9)
    _show_trees(bench, small, peaks[0])


def _show_trees(bench: Bench, flat: _Side, its_peak: Figure) -> None:
    trees = _Side(bench, len(flat.fleet.names), has_trees=True)
    trees.restart()
    trees.call(bench.scaled(_CALLS_IN_A_ROUND, least=3))
    trees.audit()
    peak, which = Figure(trees.process.peak_memory(), "bytes"), f"{trees.name}, with eight GPUs"
    bench.row(f"Peak memory in process, {which}", peak, ("Flat hosts", its_peak))
    beside = "Flat hosts", median(flat.starts)
    bench.row(f"The first claim after a restart, {which}", median(trees.starts), beside)
