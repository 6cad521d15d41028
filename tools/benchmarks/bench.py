"""What a section runs on: its options, a folder, stopwatches, and a place for its rows."""

import argparse
import cProfile
import pstats
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tools.benchmarks.remote import Remote
from tools.benchmarks.results import Figure, Row, median

_PROFILE_LINES = 45


class Skipped(Exception):
    """The section lacks something that is not the benchmark's to provide."""


class CheckFailed(Exception):
    """The figures would mean nothing."""


def check(condition: object, complaint: str) -> None:
    if not condition:
        raise CheckFailed(complaint)


class Stopwatch:
    def __init__(self, profile: cProfile.Profile | None) -> None:
        self.seconds: list[float] = []
        self._profile = profile

    def __call__(self, action: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        try:
            return (
                self._profile.runcall(action, *arguments) if self._profile else action(*arguments)
            )
        finally:
            self.seconds.append(time.perf_counter() - began)

    @property
    def median(self) -> Figure:
        return median(self.seconds)

    @property
    def mean(self) -> Figure:
        return Figure(sum(self.seconds) / len(self.seconds), runs=len(self.seconds))


class Bench(ExitStack):
    """Whatever a section enters here is closed when the section ends."""

    def __init__(self, options: argparse.Namespace, rows: list[Row]) -> None:
        super().__init__()
        self.options, self._rows = options, rows
        self._folder = self.enter_context(
            tempfile.TemporaryDirectory(prefix="bench-", dir=options.folder)
        )

    def scaled(self, count: float, least: int = 1) -> int:
        return max(least, round(count * self.options.scale))

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def new_ledger(self) -> str:
        return f"sqlite:///{self.new_folder() / 'ledger.db'}"

    def helper(self, factory: str, *arguments: Any, prefix: Sequence[str] = ()) -> Remote:
        return self.enter_context(Remote(factory, *arguments, prefix=prefix))

    def peer(self, factory: str, *arguments: Any) -> Remote:
        python = self.options.peers / "bin" / "python"
        if not python.exists():
            raise Skipped(f"Nova and Placement are not installed in {self.options.peers}")
        return self.enter_context(Remote(f"peers.{factory}", *arguments, python=python))

    def stopwatch(self, name: str) -> Stopwatch:
        profile = cProfile.Profile() if self.options.profile else None
        if profile:
            self.callback(_print_profile, name, profile)
        return Stopwatch(profile)

    def row(self, *cells: Any, **target: float) -> None:
        self._rows.append(row := Row(*cells, **target))
        print(row.line(self.options.is_judged), flush=True)


def _print_profile(name: str, profile: cProfile.Profile) -> None:
    if profile.getstats():
        print(f"\nProfile: {name}")
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(_PROFILE_LINES)
