"""`replay`, which compares stacks on a trace."""

import argparse
import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from cliff import lister

from scheduler.cli.base import Command, read_document
from scheduler.cli.cells import cell
from scheduler.errors import InvalidPolicy

if TYPE_CHECKING:
    from scheduler.replay.filling import Filling, Run

_COLUMNS = ("stack", "allocated_percent", "by_seed", "requests", "refused")


class Replay(Command, lister.Lister):
    """Fill a simulated fleet from a trace, and show how much of its GPUs each stack gives out."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("trace", metavar="TRACE", help="a request on each line, as JSON; or a CSV of pods")
        add("--nodes", metavar="CSV", help="the nodes that go with a CSV of pods")
        add("--fleet", action="append", metavar="FILE", help="hosts, stacks, flavors; repeatable")
        add("--stack", action="append", metavar="NAME", help="repeatable; gpu-packing by default")
        add("--seeds", type=int, default=1, metavar="N", help="run with seeds 0 to N - 1")
        add("--demand", type=float, default=130, metavar="PERCENT", help="of capacity; 130")
        add("--plot", metavar="FILE", help="draw the runs in a .png, .svg or .pdf")

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[Sequence[str], list[list[Any]]]:
        from scheduler.replay.plot import Plot

        args = parsed_args
        if not (args.nodes or args.fleet):
            self.usage_error("give the hosts, with --fleet or --nodes")
        if args.seeds < 1 or not 0 < args.demand <= 1000:
            self.usage_error("--seeds must be at least 1, and --demand above 0 and up to 1000")
        plot = Plot(args.plot) if args.plot else None
        filling, stacks = _filling(args), list(dict.fromkeys(args.stack or ["gpu-packing"]))
        for stack in stacks:
            filling.check_stack(stack)
        runs = self._run(filling, stacks, args.seeds, args.demand)
        if plot:
            plot.save(runs, args.demand)
        return _COLUMNS, [_row([run for run in runs if run.stack == stack]) for stack in stacks]

    def _run(self, filling: "Filling", stacks: list[str], seeds: int, demand: float) -> list["Run"]:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        runs = []
        with Progress(console=Console(file=self.app.stderr)) as bars:
            tasks = {stack: bars.add_task(escape(stack), total=seeds) for stack in stacks}

            def show(stack: str, seed: int, done: float) -> None:
                bars.update(tasks[stack], completed=seed + done)

            for stack, seed in itertools.product(stacks, range(seeds)):
                runs.append(filling.run(stack, seed, demand, partial(show, stack, seed)))
        return runs


def _filling(args: argparse.Namespace) -> "Filling":
    from scheduler import config
    from scheduler.replay import traces
    from scheduler.replay.filling import Filling

    fleets = [read_document(path, InvalidPolicy) for path in args.fleet or ()]
    if args.nodes:
        nodes = traces.read_nodes(args.nodes)
        fleets = [*(fleet | {"hosts": []} for fleet in fleets), {"hosts": nodes}]
        trace = traces.read_pods(args.trace, nodes)
    else:
        trace = traces.read_requests(args.trace)
    settings = dataclasses.asdict(config.settings(config.load(args.config_file)))
    return Filling(fleets, trace, settings | {"enable_new_hosts": True})


def _row(runs: list["Run"]) -> list[Any]:
    return [
        runs[0].stack,
        round(statistics.mean(run.allocated for run in runs), 2),
        cell([round(run.allocated, 2) for run in runs]),
        round(statistics.mean(len(run.curve) for run in runs)),
        round(statistics.mean(run.refused for run in runs)),
    ]
