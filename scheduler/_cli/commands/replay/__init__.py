"""`replay`, which compares stacks on a trace of requests, or backfilling on one of leases."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from cliff import lister

from scheduler._cli.arguments import given
from scheduler._cli.base import Command
from scheduler._cli.cells import cell

_BACKFILL_MODES = ("off", "aggressive", "conservative")
_FOR_REQUESTS = ("nodes", "fleet", "stack", "seeds", "demand", "plot")
_FOR_LEASES = ("hosts", "limit", "backfill", "timeline")


class Replay(lister.Lister, Command):
    """Run a trace on a simulated fleet, to compare stacks or backfilling modes."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "trace",
            metavar="TRACE",
            help="a request on each line, as JSON; a CSV of pods; or leases, as .swf or .lwf",
        )
        add = parser.add_argument_group(
            "requests or pods: the GPUs that stacks give out"
        ).add_argument
        add("--nodes", metavar="CSV", help="the nodes that go with a CSV of pods")
        add("--fleet", action="append", metavar="FILE", help="hosts, stacks, flavors; repeatable")
        add("--stack", action="append", metavar="NAME", help="repeatable; gpu-packing by default")
        add("--seeds", type=int, metavar="N", help="run with seeds 0 to N - 1")
        add("--demand", type=float, metavar="PERCENT", help="of capacity; 130")
        add("--plot", metavar="FILE", help="draw the runs in a .png, .svg or .pdf")
        add = parser.add_argument_group("leases: utilisation, waits and slowdown").add_argument
        add("--hosts", type=int, metavar="N", help="identical hosts, in place of the trace's own")
        add("--limit", type=int, metavar="N", help="only the first N jobs that can be replayed")
        add(
            "--backfill",
            action="append",
            choices=_BACKFILL_MODES,
            metavar="MODE",
            help="off, aggressive or conservative; repeatable. The default is all three",
        )
        add("--timeline", action="store_true", default=None, help="show when each lease ran")

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[Sequence[str], list[list[Any]]]:
        names, rows = self._compare(parsed_args)
        return names, [[cell(value, parsed_args.formatter) for value in row] for row in rows]

    def _compare(self, args: argparse.Namespace) -> tuple[Sequence[str], list[list[Any]]]:
        from scheduler._cli.commands.replay import leases, stacks

        if read := leases.reader_of(args.trace):
            for name in given(args, _FOR_REQUESTS):
                self.usage_error(f"--{name} does not apply to a trace of leases")
            modes = list(dict.fromkeys(args.backfill or _BACKFILL_MODES))
            return leases.compare(self, args, read(args.trace), modes, _options(args))
        for name in given(args, _FOR_LEASES):
            self.usage_error(f"--{name} applies only to a trace named *.swf or *.lwf")
        return stacks.compare(self, args, _options(args))


def _options(args: argparse.Namespace) -> dict[str, Any]:
    from scheduler import _config

    settings = _config.settings(_config.load(args.config_file))
    return dataclasses.asdict(settings) | {"enable_new_hosts": True}
