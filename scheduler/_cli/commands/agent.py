"""`agent`."""

import argparse
import contextlib
import json
import logging
import threading
from collections.abc import Iterator

from scheduler._cli.daemon import Daemon
from scheduler._cli.signals import Signals
from scheduler._cli.text import escape_logs


class Agent(Daemon):
    """Report this machine's resources and capabilities."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--once", action="store_true", help="send one report and exit")
        parser.add_argument("--print", action="store_true", help="show the report; send nothing")
        parser.add_argument(
            "--clear-fault",
            metavar="NAME",
            help="clear the fault of this GPU, or forget one that is gone, and exit",
        )

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        if parsed_args.clear_fault is not None:
            if parsed_args.once or parsed_args.print:
                self.usage_error("--clear-fault goes with neither --once nor --print")
            self._clear_fault(parsed_args)
        elif parsed_args.print or parsed_args.once:
            with self._showing_warnings():
                (self._print if parsed_args.print else self._send_once)(parsed_args)
        else:
            self._keep_reporting(parsed_args)

    def _clear_fault(self, args: argparse.Namespace) -> None:
        from scheduler import _config
        from scheduler.agent._probes.gpu_state import clear_fault
        from scheduler.agent._state import StateDirectory
        from scheduler.agent._sysfs import Sysfs

        options = _config.load(args.config_file).agent
        done = clear_fault(
            StateDirectory(options.state_dir), Sysfs(options.sysfs_root), args.clear_fault
        )
        print(done, file=self.app.stdout)

    def _print(self, args: argparse.Namespace) -> None:
        from scheduler import _config
        from scheduler.agent._report_builder import ReportBuilder

        builder = ReportBuilder(_config.load(args.config_file), read_only=True)
        builder.run_probes()
        print(json.dumps(builder.build(), indent=2), file=self.app.stdout)

    def _send_once(self, args: argparse.Namespace) -> None:
        from scheduler.agent import Publisher

        with self.client(args) as client:
            publisher = Publisher(client, config_file=args.config_file)
            print(f"The report goes to {client}", file=self.app.stderr)
            publisher.publish()

    def _keep_reporting(self, args: argparse.Namespace) -> None:
        from scheduler.agent import Publisher

        with self.client(args) as client:
            signals = Signals()
            self.configure(args)
            publisher = Publisher(client, config_file=args.config_file)

            def run(stop: threading.Event) -> None:
                with publisher:
                    stop.wait()

            def reload() -> None:
                self.configure(args)
                publisher.reload()

            signals.supervise(run, reload)

    @contextlib.contextmanager
    def _showing_warnings(self) -> Iterator[None]:
        """A single run keeps no log, but must still say what is wrong with a probe."""
        handler, logger = (
            logging.StreamHandler(self.app.stderr),
            logging.getLogger("scheduler.agent"),
        )
        handler.setFormatter(logging.Formatter("warning: %(message)s"))
        handler.setLevel(logging.WARNING)
        logger.addHandler(handler)
        escape_logs()
        try:
            yield
        finally:
            logger.removeHandler(handler)
