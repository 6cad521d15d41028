"""`worker`."""

import argparse
import gc

from scheduler._cli.daemon import Daemon
from scheduler._cli.signals import Signals

# Python's own is 10. Each stands for about 8,000 more objects made than freed.
_YOUNG_COLLECTIONS_PER_FULL = 200


class Worker(Daemon):
    """Answer calls and read broadcasts, on the bus."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--aggregate",
            action="append",
            default=[],
            metavar="NAME",
            help="serve this one; repeatable. The default is all of them, as they come and go",
        )
        parser.add_argument(
            "--metrics-bind", metavar="ADDRESS:PORT", help="the default is [scheduler] metrics_bind"
        )

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        signals = Signals()
        from scheduler import _worker

        _collect_garbage_seldom()
        serving = _worker.Worker(self.configure(parsed_args), parsed_args.aggregate)
        with serving.scraped_at(parsed_args.metrics_bind):
            signals.supervise(serving.run, lambda: serving.reconfigure(self.configure(parsed_args)))


def _collect_garbage_seldom() -> None:
    """A full collection stops every call while it walks the fleet, and finds next to nothing.

    Only the modules are frozen: cycles among anything else could become garbage, and never go.
    """
    gc.collect()
    gc.freeze()
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, _YOUNG_COLLECTIONS_PER_FULL)
