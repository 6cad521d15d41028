"""`replay`, which compares stacks on a trace of requests, or backfilling on one of leases."""

import argparse
import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cliff import lister

from scheduler._cli.arguments import given
from scheduler._cli.base import Argument, Command, Flag, Group, Json
from scheduler._cli.input_file import InputFile
from scheduler._cli.output import cell, duration
from scheduler.errors import InvalidPolicy

if TYPE_CHECKING:
    from scheduler._replay.gpu_packing import PackingExperiment, Run
    from scheduler._replay.lease_workload import Workload

_BACKFILL_MODES = ("off", "aggressive", "conservative")
_FOR_REQUESTS = Group(
    "requests or pods: the GPUs that stacks give out",
    Argument("--nodes", "CSV", "the nodes that go with a CSV of pods"),
    Argument("--fleet", "FILE", "hosts, stacks, flavors; repeatable", action="append"),
    Argument("--stack", "NAME", "repeatable; gpu-packing by default", action="append"),
    Argument("--seeds", "N", "run with seeds 0 to N - 1", type=int),
    Argument("--demand", "PERCENT", "of capacity; 130", type=float),
    Argument("--plot", "FILE", "draw the runs in a .png, .svg or .pdf"),
)
_FOR_LEASES = Group(
    "leases: utilisation, waits and slowdown",
    Argument("--hosts", "N", "identical hosts, in place of the trace's own", type=int),
    Argument("--limit", "N", "only the first N jobs that can be replayed", type=int),
    Argument(
        "--backfill",
        "MODE",
        "off, aggressive or conservative; repeatable. The default is all three",
        action="append",
        choices=_BACKFILL_MODES,
    ),
    Flag("--timeline", "show when each lease ran", default=None),
)
_TIMES = ("mean_wait", "p95_wait", "longest_wait", "makespan", "arrival", "promised")
_LISTS_OF_TIMES = ("starts", "ends")


class Replay(lister.Lister, Command, name="replay"):
    """Run a trace on a simulated fleet, to compare stacks or backfilling modes."""

    arguments = (
        Argument(
            "trace",
            "TRACE",
            "a request on each line, as JSON; a CSV of pods; or leases, as .swf or .lwf",
        ),
        _FOR_REQUESTS,
        _FOR_LEASES,
    )

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[Sequence[str], list[list[Any]]]:
        from scheduler._replay.lwf import read_lwf
        from scheduler._replay.swf import read_swf

        args, readers = parsed_args, {".swf": read_swf, ".lwf": read_lwf}
        if read := readers.get(Path(args.trace.lower().removesuffix(".gz")).suffix):
            for name in given(args, _FOR_REQUESTS.dests):
                self.usage_error(f"--{name} does not apply to a trace of leases")
            rows = self._compare_backfill(args, read(args.trace), _options(args))
        else:
            for name in given(args, _FOR_LEASES.dests):
                self.usage_error(f"--{name} applies only to a trace named *.swf or *.lwf")
            rows = self._compare_stacks(args, _options(args))
        return list(rows[0]), [[cell(one, args.formatter) for one in row.values()] for row in rows]

    def _compare_backfill(
        self, args: argparse.Namespace, workload: "Workload", options: Json
    ) -> list[Json]:
        from scheduler._replay.backfill import replay_leases, summarize, timeline
        from scheduler._replay.lease_workload import MAX_HOSTS, node_count

        if args.hosts is not None:
            workload = workload.on_hosts(args.hosts)
        if args.limit is not None:
            if args.limit < 1:
                self.usage_error("--limit must be at least 1")
            workload = workload.first(args.limit)
        if not workload.site:
            self.usage_error(f"{args.trace} does not say what it ran on: give --hosts")
        if not 1 <= (hosts := node_count(workload.site)) <= MAX_HOSTS:
            self.usage_error(
                f"the fleet must have 1 to {MAX_HOSTS} hosts, not {hosts}: see --hosts"
            )
        self.warn(f"jobs skipped for {why}: {count}" for why, count in workload.skipped.items())
        modes, rows = list(dict.fromkeys(args.backfill or _BACKFILL_MODES)), []
        with self._progress_bars(modes, runs=1) as show:
            for mode in modes:
                outcomes = replay_leases(workload, mode, options, partial(show, mode, 0))
                found = (
                    map(timeline, outcomes) if args.timeline else [summarize(workload, outcomes)]
                )
                rows += [{"backfill": mode} | row for row in found]
        return list(map(_with_durations, rows)) if args.formatter == "table" else rows

    def _compare_stacks(self, args: argparse.Namespace, options: Json) -> list[Json]:
        from scheduler._replay.gpu_packing import Plot

        seeds = 1 if args.seeds is None else args.seeds
        demand = 130 if args.demand is None else args.demand
        if not (args.nodes or args.fleet):
            self.usage_error("give the hosts, with --fleet or --nodes")
        if seeds < 1 or not 0 < demand <= 1000:
            self.usage_error("--seeds must be at least 1, and --demand above 0 and up to 1000")
        plot = Plot(args.plot) if args.plot else None
        experiment = _experiment(args, options)
        stacks = list(dict.fromkeys(args.stack or ["gpu-packing"]))
        for stack in stacks:
            experiment.check_stack(stack)
        with self._progress_bars(stacks, runs=seeds) as show:
            runs = [
                experiment.run(stack, seed, demand, partial(show, stack, seed))
                for stack, seed in itertools.product(stacks, range(seeds))
            ]
        if plot:
            plot.save(runs, demand)
        return [_stack_row([run for run in runs if run.stack == stack]) for stack in stacks]

    @contextlib.contextmanager
    def _progress_bars(self, names: list[str], runs: int) -> Iterator[Callable[..., None]]:
        """Gives a function of a bar's name, a run's number, and the part of it that is done."""
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(file=self.app.stderr)) as bars:
            tasks = {name: bars.add_task(escape(name), total=runs) for name in names}
            yield lambda name, run, done: bars.update(tasks[name], completed=run + done)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    from scheduler import _config

    settings = _config.settings(_config.load(args.config_file))
    return dataclasses.asdict(settings) | {"enable_new_hosts": True}


def _with_durations(row: Json) -> Json:
    times: Json = {key: duration(row[key]) for key in _TIMES if row.get(key) is not None}
    return row | times | {k: list(map(duration, row[k])) for k in _LISTS_OF_TIMES if k in row}


def _experiment(args: argparse.Namespace, options: Json) -> "PackingExperiment":
    from scheduler._replay import request_traces
    from scheduler._replay.gpu_packing import FleetSource, PackingExperiment

    files = [InputFile(path, InvalidPolicy) for path in args.fleet or ()]
    fleets: list[FleetSource] = [(file.value, file.locating_errors()) for file in files]
    if args.nodes:
        nodes = request_traces.read_nodes(args.nodes)
        fleets = [(fleet | {"hosts": []}, context) for fleet, context in fleets]
        fleets.append(({"hosts": nodes}, contextlib.nullcontext()))
        trace = request_traces.read_pods(args.trace, nodes)
    else:
        trace = request_traces.read_requests(args.trace)
    return PackingExperiment(fleets, trace, options)


def _stack_row(runs: list["Run"]) -> Json:
    return {
        "stack": runs[0].stack,
        "allocated_percent": round(statistics.mean(run.allocated for run in runs), 2),
        "by_seed": [round(run.allocated, 2) for run in runs],
        "requests": round(statistics.mean(len(run.curve) for run in runs)),
        "refused": round(statistics.mean(run.refused for run in runs)),
    }
