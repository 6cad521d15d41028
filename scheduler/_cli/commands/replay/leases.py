"""`replay` of a trace of leases: how its jobs fare in each backfilling mode."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cliff import columns
from rich.console import Console
from rich.progress import Progress

from scheduler._cli.base import Command, Json
from scheduler._cli.cells import cell
from scheduler._replay.figures import figures_of
from scheduler._replay.lwf import read_lwf
from scheduler._replay.playback import Outcome, play
from scheduler._replay.swf import read_swf
from scheduler._replay.workload import MAX_HOSTS, Workload, node_count

_READERS = {".swf": read_swf, ".lwf": read_lwf}


class _Times(columns.FormattableColumn[int | list[int] | None]):
    """H:MM:SS in a table, and seconds in the other formats."""

    def human_readable(self) -> str:
        value = self.machine_readable()
        times = [value] if isinstance(value, int) else value or []
        return "\n".join(f"{time // 3600}:{time // 60 % 60:02}:{time % 60:02}" for time in times)


def reader_of(path: str) -> Callable[[str], Workload] | None:
    return _READERS.get(Path(path.lower().removesuffix(".gz")).suffix)


def compare(
    command: Command, args: argparse.Namespace, workload: Workload, modes: list[str], options: Json
) -> tuple[Sequence[str], list[list[Any]]]:
    if args.hosts is not None:
        workload = workload.on_hosts(args.hosts)
    if args.jobs is not None:
        if args.jobs < 1:
            command.usage_error("--jobs must be at least 1")
        workload = workload.first(args.jobs)
    if not workload.site:
        command.usage_error(f"{args.trace} does not say what it ran on: give --hosts")
    if not 1 <= (hosts := node_count(workload.site)) <= MAX_HOSTS:
        command.usage_error(f"the fleet must have 1 to {MAX_HOSTS} hosts, not {hosts}: see --hosts")
    command.warn(f"jobs skipped for {lack}: {count}" for lack, count in workload.skipped.items())
    rows = []
    with Progress(console=Console(file=command.app.stderr)) as bars:
        tasks = {mode: bars.add_task(mode, total=1) for mode in modes}

        def show(mode: str, done: float) -> None:
            bars.update(tasks[mode], completed=done)

        for mode in modes:
            outcomes = play(workload, mode, options, partial(show, mode))
            found = map(_timeline, outcomes) if args.timeline else [_summary(workload, outcomes)]
            rows += [{"backfill": mode} | row for row in found]
    return list(rows[0]), [list(row.values()) for row in rows]


def _summary(workload: Workload, outcomes: list[Outcome]) -> Json:
    figures, skipped = figures_of(outcomes, workload.site), workload.skipped.total()
    return {
        "jobs": len(outcomes) + skipped,
        "skipped": skipped,
        "refused": sum(outcome.refusal is not None for outcome in outcomes),
        "utilisation_percent": cell(figures.utilisation_percent),
        "mean_wait": _Times(figures.mean_wait),
        "p95_wait": _Times(figures.p95_wait),
        "longest_wait": _Times(figures.longest_wait),
        "mean_slowdown": cell(figures.mean_slowdown),
        "preemptions": sum(outcome.preemptions for outcome in outcomes),
        "makespan": _Times(figures.makespan),
    }


def _timeline(outcome: Outcome) -> Json:
    return {
        "job": outcome.job.name,
        "nodes": node_count(outcome.job.nodes),
        "arrival": _Times(outcome.job.arrival),
        "promised": _Times(outcome.promised),
        "starts": _Times(outcome.starts),
        "ends": _Times(outcome.ends),
        "state": "refused" if outcome.refusal else "ended",
        "reason": cell(outcome.refusal),
    }
