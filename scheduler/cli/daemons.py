"""`worker` and `agent`, which run until they are signalled."""

import argparse
import contextlib
import gc
import json
import logging
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from scheduler.cli.base import Command
from scheduler.cli.text import escape_logs
from scheduler.errors import InvalidConfig, SchedulerError

if TYPE_CHECKING:
    from oslo_config import cfg

LOG = logging.getLogger(__name__)

_SHUTDOWN_LIMIT_S = 45
# Python's own is 10. Each stands for about 8,000 more objects made than freed.
_YOUNG_COLLECTIONS_PER_FULL = 200


class Daemon(Command):
    def configure(self, args: argparse.Namespace) -> "cfg.ConfigOpts":
        """Read the configuration, and log as it says."""
        from oslo_config import cfg
        from oslo_log import log

        from scheduler import config

        conf = config.load(args.config_file, log.register_options)
        conf.set_default("use_stderr", True)
        if self.app.options.debug:
            conf.set_override("debug", True)
        try:
            quiet = ["alembic=WARN", "uvicorn.error=WARN"]
            conf.set_default("default_log_levels", [*log.get_default_log_levels(), *quiet])
            log.setup(conf, config.PROJECT)
        except (cfg.Error, log.LogConfigError, OSError, ValueError) as problem:
            raise InvalidConfig(f"logging: {problem}") from None
        escape_logs()
        # cliff would log a failure that is about to be printed as well.
        self.app.LOG.disabled = not self.app.options.debug
        return conf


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
            "--metrics-bind", metavar="ADDRESS:PORT", help="answer Prometheus's scrapes here"
        )

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        signals = Signals()
        from scheduler import worker

        _collect_garbage_seldom()
        serving = worker.Worker(self.configure(parsed_args), parsed_args.aggregate)
        with serving.scraped_at(parsed_args.metrics_bind):
            signals.supervise(serving.run, lambda: serving.reconfigure(self.configure(parsed_args)))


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
        from scheduler import config
        from scheduler.agent.probes.cards import clear_fault
        from scheduler.agent.state import State
        from scheduler.agent.sysfs import Sysfs

        options = config.load(args.config_file).agent
        done = clear_fault(State(options.state_dir), Sysfs(options.sysfs_root), args.clear_fault)
        print(done, file=self.app.stdout)

    def _print(self, args: argparse.Namespace) -> None:
        from scheduler import config
        from scheduler.agent.machine import Machine

        machine = Machine(config.load(args.config_file), read_only=True)
        machine.look()
        print(json.dumps(machine.take_stock(), indent=2), file=self.app.stdout)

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


def _refuse_to_reload() -> None:
    raise InvalidConfig("the gateway reads it only when it starts")


class Signals:
    """Queues signals from the moment that it is created, for the main thread to act on."""

    def __init__(self) -> None:
        # Unlike an Event, a SimpleQueue is safe to use from a signal handler.
        self._events: queue.SimpleQueue[int | BaseException | None] = queue.SimpleQueue()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda received, _: self._events.put(received))

    def supervise(
        self, run: Callable[[threading.Event], None], reload: Callable[[], None] = _refuse_to_reload
    ) -> None:
        """Keep `run` going on a thread: SIGHUP reloads, and SIGTERM or SIGINT asks it to stop."""
        stop = threading.Event()
        threading.Thread(target=self._run, args=(run, stop), daemon=True).start()
        while (event := self._next()) is not None:
            if isinstance(event, BaseException):
                raise event
            if event == signal.SIGHUP:
                try:
                    reload()
                    LOG.info("Reloaded the configuration")
                except SchedulerError as problem:
                    LOG.error("Keeping the old configuration: %s", problem)
            elif not stop.is_set():
                LOG.info("Stopping, once the work in hand is done")
                stop.set()
                _exit_after(_SHUTDOWN_LIMIT_S)

    def _next(self) -> int | BaseException | None:
        # A signal may land on another thread, and its handler then waits for this one to wake.
        while True:
            with contextlib.suppress(queue.Empty):
                return self._events.get(timeout=0.2)

    def _run(self, run: Callable[[threading.Event], None], stop: threading.Event) -> None:
        try:
            run(stop)
        except BaseException as problem:
            self._events.put(problem)
        else:
            self._events.put(None)


def _collect_garbage_seldom() -> None:
    """A full collection stops every call while it walks the fleet, and finds next to nothing.

    Only the modules are frozen: cycles among anything else could become garbage, and never go.
    """
    gc.collect()
    gc.freeze()
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, _YOUNG_COLLECTIONS_PER_FULL)


def _exit_after(seconds: float) -> None:
    """oslo.messaging waits for a lost broker without end, even to close."""

    def give_up() -> None:
        LOG.error("Still not stopped after %g s: exiting anyway", seconds)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
