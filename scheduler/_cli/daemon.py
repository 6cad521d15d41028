"""What a long-running command needs: a log, and signals that reload or stop it."""

import argparse
import contextlib
import logging
import os
import queue
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from scheduler._cli.base import Command
from scheduler._cli.escapes import escape_logs
from scheduler.errors import InvalidConfig, SchedulerError

if TYPE_CHECKING:
    from oslo_config import cfg

LOG = logging.getLogger(__name__)

_SHUTDOWN_LIMIT_S = 45


class Daemon(Command):
    def configure(self, args: argparse.Namespace) -> "cfg.ConfigOpts":
        """Read the configuration, and log as it says."""
        from oslo_config import cfg
        from oslo_log import log

        from scheduler import _config
        from scheduler._config.files import PROJECT

        conf = _config.load(args.config_file, log.register_options)
        conf.set_default("use_stderr", True)
        if self.app.options.debug:
            conf.set_override("debug", True)
        try:
            quiet = ["alembic=WARN", "uvicorn.error=WARN"]
            conf.set_default("default_log_levels", [*log.get_default_log_levels(), *quiet])
            log.setup(conf, PROJECT)
        except (cfg.Error, log.LogConfigError, OSError, ValueError) as problem:
            raise InvalidConfig(f"logging: {problem}") from None
        escape_logs()
        # cliff would log a failure that is about to be printed as well.
        self.app.LOG.disabled = not self.app.options.debug
        return conf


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


def _exit_after(seconds: float) -> None:
    """oslo.messaging waits for a lost broker without end, even to close."""

    def give_up() -> None:
        LOG.error("Still not stopped after %g s: exiting anyway", seconds)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
