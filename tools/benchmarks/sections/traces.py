"""`scheduler replay` on published traces, which are not the project's to ship."""

import json
import subprocess
import time
from datetime import timedelta
from pathlib import Path

from tests.support.cloud import SCHEDULER, write_config
from tools.benchmarks.bench import Bench, Skipped, check
from tools.benchmarks.remote import ROOT
from tools.benchmarks.results import Figure
from tools.benchmarks.shapes import Json


def backfilling(bench: Bench) -> None:
    """A log of 1,000 jobs in each backfilling mode; needs --jobs"""
    if not bench.options.jobs:
        raise Skipped("give a log of jobs with --jobs")
    for mode in ("off", "aggressive", "conservative"):
        options = ["--hosts=144", f"--limit={bench.scaled(1000)}", f"--backfill={mode}"]
        seconds, found = _replay(bench, bench.options.jobs, *options)
        waits = [timedelta(seconds=found[f"{which}_wait"]) for which in ("mean", "p95", "longest")]
        bench.row(
            f"Backfilling `{mode}`, {found['jobs'] - found['skipped']:,} jobs",
            f"utilisation {found['utilisation_percent']:.2f}%; "
            "mean wait {}, 95th percentile {}, longest {}; ".format(*waits)
            + f"mean slowdown {found['mean_slowdown']:.2f}",
        )
        bench.row(f"Backfilling `{mode}`: the replay", Figure(seconds))


def packing(bench: Bench) -> None:
    """The share of GPUs that each stack gives out; needs --nodes and --pods"""
    options = bench.options
    if not (options.nodes and options.pods):
        raise Skipped("give Alibaba's GPU trace with --nodes and --pods")

    def fill(pods: Path, stack: str, seeds: int) -> tuple[float, Json]:
        fleet = [f"--nodes={options.nodes}", f"--fleet={ROOT / 'etc' / 'baselines.yaml'}"]
        run = [f"--stack={stack}", f"--seeds={seeds}", f"--demand={bench.scaled(130)}"]
        return _replay(bench, pods, *fleet, *run)

    seconds, found = fill(options.pods, "gpu-packing", 1)
    what = f"`gpu-packing` on the whole trace, {found['requests']:,} requests"
    bench.row(what, Figure(seconds), under=60)
    runs = [(options.pods, stack, 10) for stack in ("gpu-packing", "best-fit", "random")]
    for pods, stack, seeds in [*runs, *((pods, "gpu-packing", 3) for pods in options.more_pods)]:
        _, found = fill(pods, stack, bench.scaled(seeds))
        shares = found["by_seed"]
        bench.row(
            f"GPUs allocated by `{stack}` on {pods.stem}, seeds 0 to {len(shares) - 1}",
            f"{found['allocated_percent']:.2f}%, from {min(shares):.2f} to {max(shares):.2f}",
        )


def _replay(bench: Bench, trace: Path, *options: str) -> tuple[float, Json]:
    """The seconds that the whole command takes, and its one row."""
    defaults = write_config(bench.new_folder() / "scheduler.conf")
    command = [*SCHEDULER, "replay", trace, *options, f"--config-file={defaults}", "--format=json"]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    check(done.returncode == 0, done.stderr)
    (row,) = json.loads(done.stdout)
    return seconds, row
