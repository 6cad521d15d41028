"""`replay` of a trace of requests: how much of a fleet's GPUs each stack gives out."""

import argparse
import contextlib
import itertools
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from scheduler._cli.base import Command, Json
from scheduler._cli.files import File
from scheduler._replay import traces
from scheduler._replay.filling import Filling, Run, Source
from scheduler._replay.plot import Plot
from scheduler.errors import InvalidPolicy

_COLUMNS = ("stack", "allocated_percent", "by_seed", "requests", "refused")


def compare(
    command: Command, args: argparse.Namespace, options: Json
) -> tuple[Sequence[str], list[list[Any]]]:
    seeds = 1 if args.seeds is None else args.seeds
    demand = 130 if args.demand is None else args.demand
    if not (args.nodes or args.fleet):
        command.usage_error("give the hosts, with --fleet or --nodes")
    if seeds < 1 or not 0 < demand <= 1000:
        command.usage_error("--seeds must be at least 1, and --demand above 0 and up to 1000")
    plot = Plot(args.plot) if args.plot else None
    filling, stacks = _filling(args, options), list(dict.fromkeys(args.stack or ["gpu-packing"]))
    for stack in stacks:
        filling.check_stack(stack)
    runs = []
    with Progress(console=Console(file=command.app.stderr)) as bars:
        tasks = {stack: bars.add_task(escape(stack), total=seeds) for stack in stacks}

        def show(stack: str, seed: int, done: float) -> None:
            bars.update(tasks[stack], completed=seed + done)

        for stack, seed in itertools.product(stacks, range(seeds)):
            runs.append(filling.run(stack, seed, demand, partial(show, stack, seed)))
    if plot:
        plot.save(runs, demand)
    return _COLUMNS, [_row([run for run in runs if run.stack == stack]) for stack in stacks]


def _filling(args: argparse.Namespace, options: Json) -> Filling:
    files = [File(path, InvalidPolicy) for path in args.fleet or ()]
    fleets: list[Source] = [(file.value, file.blamed()) for file in files]
    if args.nodes:
        nodes = traces.read_nodes(args.nodes)
        fleets = [(fleet | {"hosts": []}, blamed) for fleet, blamed in fleets]
        fleets.append(({"hosts": nodes}, contextlib.nullcontext()))
        trace = traces.read_pods(args.trace, nodes)
    else:
        trace = traces.read_requests(args.trace)
    return Filling(fleets, trace, options)


def _row(runs: list[Run]) -> list[Any]:
    return [
        runs[0].stack,
        round(statistics.mean(run.allocated for run in runs), 2),
        [round(run.allocated, 2) for run in runs],
        round(statistics.mean(len(run.curve) for run in runs)),
        round(statistics.mean(run.refused for run in runs)),
    ]
