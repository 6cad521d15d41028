"""The application: its commands, its global options, and how it reports a mistake."""

import argparse
import importlib.metadata
import logging
import sys
import warnings
from typing import Any

from cliff.app import App
from cliff.commandmanager import CommandManager

from scheduler.cli import claims, daemons, demo, fleet, placing
from scheduler.cli.base import Command
from scheduler.errors import SchedulerError

_COMMANDS: dict[str, type[Command]] = {
    "agent": daemons.Agent,
    "apply": fleet.Apply,
    "claim list": claims.ListClaims,
    "confirm": claims.Confirm,
    "db upgrade": fleet.UpgradeLedger,
    "demo": demo.Demo,
    "explain": placing.Explain,
    "host list": fleet.ListHosts,
    "host show": fleet.ShowHost,
    "release": claims.Release,
    "select": placing.Select,
    "worker": daemons.Worker,
}


class Scheduler(App):
    NAME = "scheduler"
    # cliff reports errors through this. Commands print theirs in `clean_up` instead.
    LOG = logging.getLogger("scheduler.cli")

    def __init__(self) -> None:
        commands = CommandManager()
        for name, command in _COMMANDS.items():
            commands.add_command(name, command)
        super().__init__(
            "A placement scheduler for mixed GPU and CPU clouds.",
            importlib.metadata.version("aggregate-scheduler"),
            commands,
            deferred_help=True,
        )

    def build_option_parser(
        self, description: str | None, version: str | None, argparse_kwargs: Any = None
    ) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(
            self.NAME,
            usage="%(prog)s [options] COMMAND ...",
            description=description,
            add_help=False,
            allow_abbrev=False,
        )
        add = parser.add_argument
        add("-h", "--help", dest="deferred_help", action="store_true", help="show help and exit")
        add("--version", action="version", version=f"{self.NAME} {version}")
        add("--debug", action="store_true", help="log everything, and show tracebacks")
        return parser

    def configure_logging(self) -> None:
        if self.options.debug:
            logging.basicConfig(level=logging.DEBUG)
        else:
            logging.getLogger().addHandler(logging.NullHandler())
            warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"

    def interact(self) -> None:
        self.run_subcommand(["help"])

    def run_subcommand(self, argv: list[str]) -> int:
        # A command reads --config-file itself, but users also put it before the command's name.
        ahead: list[str] = []
        while argv and argv[0].partition("=")[0] == "--config-file":
            taken = 1 if "=" in argv[0] else 2
            ahead, argv = [*ahead, *argv[:taken]], argv[taken:]
        try:
            self.command_manager.find_command(argv)
        except ValueError:
            close = self.get_fuzzy_matches(argv[0]) if argv else []
            close = [name for name in _COMMANDS if name.split()[:1] == argv[:1]] or close
            hint = f"did you mean {' or '.join(map(repr, close))}?" if 0 < len(close) < 3 else ""
            self._complain(f"no command is named {' '.join(argv[:2])!r}; {hint or 'see --help'}")
            return 2
        return super().run_subcommand([*argv, *ahead]) or 0

    def clean_up(self, cmd: object, result: int, err: BaseException | None) -> None:
        if isinstance(err, SchedulerError):
            self._complain(f"{type(err).__name__}: {err}")
        elif isinstance(err, Exception) and not isinstance(err, BrokenPipeError):
            self._complain(f"{type(err).__name__}: {err} (--debug shows the traceback)")

    def _complain(self, message: str) -> None:
        print(f"{self.NAME}: {' '.join(message.splitlines())}", file=self.stderr)


def main(argv: list[str] | None = None) -> int:
    return Scheduler().run((sys.argv[1:] if argv is None else argv) or ["help"])
