"""`replay` of a trace of leases: how its jobs fare in each backfilling mode."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from scheduler._cli.base import Command, Json
from scheduler._cli.cells import duration
from scheduler._replay.figures import figures_of
from scheduler._replay.lwf import read_lwf
from scheduler._replay.playback import Outcome, play
from scheduler._replay.swf import read_swf
from scheduler._replay.workload import MAX_HOSTS, Workload, node_count

_READERS = {".swf": read_swf, ".lwf": read_lwf}


_TIMES = ("mean_wait", "p95_wait", "longest_wait", "makespan", "arrival", "promised")
_LISTS_OF_TIMES = ("starts", "ends")


def reader_of(path: str) -> Callable[[str], Workload] | None:
    return _READERS.get(Path(path.lower().removesuffix(".gz")).suffix)


def compare(
    command: Command, args: argparse.Namespace, workload: Workload, modes: list[str], options: Json
) -> tuple[Sequence[str], list[list[Any]]]:
    if args.hosts is not None:
        workload = workload.on_hosts(args.hosts)
    if args.limit is not None:
        if args.limit < 1:
            command.usage_error("--limit must be at least 1")
        workload = workload.first(args.limit)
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
    if args.formatter == "table":
        rows = list(map(_with_durations, rows))
    return list(rows[0]), [list(row.values()) for row in rows]


def _with_durations(row: Json) -> Json:
    times: Json = {key: duration(row[key]) for key in _TIMES if row.get(key) is not None}
    return row | times | {k: list(map(duration, row[k])) for k in _LISTS_OF_TIMES if k in row}


def _summary(workload: Workload, outcomes: list[Outcome]) -> Json:
    figures, skipped = figures_of(outcomes, workload.site), workload.skipped.total()
    return {
        "jobs": len(outcomes) + skipped,
        "skipped": skipped,
        "refused": sum(outcome.refusal is not None for outcome in outcomes),
        "utilisation_percent": figures.utilisation_percent,
        "mean_wait": figures.mean_wait,
        "p95_wait": figures.p95_wait,
        "longest_wait": figures.longest_wait,
        "mean_slowdown": figures.mean_slowdown,
        "preemptions": sum(outcome.preemptions for outcome in outcomes),
        "makespan": figures.makespan,
    }


def _timeline(outcome: Outcome) -> Json:
    return {
        "job": outcome.job.name,
        "nodes": node_count(outcome.job.nodes),
        "arrival": outcome.job.arrival,
        "promised": outcome.promised,
        "starts": outcome.starts,
        "ends": outcome.ends,
        "state": "refused" if outcome.refusal else "ended",
        "reason": outcome.refusal,
    }
