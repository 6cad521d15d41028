"""The application: its global options, and how it reports a mistake."""

import argparse
import difflib
import importlib.metadata
import logging
import sys
import warnings
from typing import Any

from cliff.app import App
from cliff.commandmanager import CommandManager

from scheduler._cli.commands import COMMANDS
from scheduler._cli.text import escape_logs, printable
from scheduler.errors import SchedulerError


class Scheduler(App):
    NAME = "scheduler"
    # cliff reports errors through this. Commands print theirs in `clean_up` instead.
    LOG = logging.getLogger("scheduler._cli")

    def __init__(self) -> None:
        commands = CommandManager()
        for name, command in COMMANDS.items():
            commands.add_command(name, command)
        super().__init__(
            "A placement scheduler for mixed GPU, CPU and bare-metal clouds.",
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
            escape_logs()
        else:
            logging.getLogger().addHandler(logging.NullHandler())
            warnings.formatwarning = lambda message, *_, **__: (
                f"warning: {printable(str(message))}\n"
            )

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
            self._complain(f"no command is named {' '.join(argv[:2])!r}; {_way_out(argv)}")
            return 2
        return super().run_subcommand([*argv, *ahead]) or 0

    def clean_up(self, cmd: object, result: int, err: BaseException | None) -> None:
        if isinstance(err, SchedulerError):
            self._complain(f"{type(err).__name__}: {err}")
        elif isinstance(err, Exception) and not isinstance(err, BrokenPipeError):
            self._complain(f"{type(err).__name__}: {err} (--debug shows the traceback)")

    def _complain(self, message: str) -> None:
        print(f"{self.NAME}: {printable(' '.join(message.splitlines()))}", file=self.stderr)


def _way_out(argv: list[str]) -> str:
    family = [name for name in COMMANDS if name.split()[:1] == argv[:1]]
    typed = (" ".join(argv[:words]) for words in (3, 2, 1) if not family or 1 < words <= len(argv))
    for words in typed:
        if close := difflib.get_close_matches(words, family or COMMANDS, n=1, cutoff=0.8):
            return f"did you mean {close[0]!r}?"
    return f"there are {', '.join(map(repr, family))}" if family else "see --help"


def main(argv: list[str] | None = None) -> int:
    return Scheduler().run((sys.argv[1:] if argv is None else argv) or ["help"])
