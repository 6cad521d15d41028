"""The application: its commands, its global options, and how it reports a mistake."""

import argparse
import difflib
import importlib.metadata
import logging
import sys
import warnings
from typing import Any

from cliff.app import App
from cliff.commandmanager import CommandManager

from scheduler.cli import (
    claims,
    daemons,
    demo,
    doors,
    entries,
    explaining,
    hosts,
    leases,
    nova,
    placing,
    policy,
    private,
    replay,
    topology,
    upkeep,
)
from scheduler.cli.base import Command
from scheduler.cli.text import escape_logs, printable
from scheduler.errors import SchedulerError

_COMMANDS: dict[str, type[Command]] = {
    "agent": daemons.Agent,
    "aggregate add host": entries.AddHosts,
    "aggregate create": entries.CreateAggregate,
    "aggregate delete": entries.DeleteAggregate,
    "aggregate list": entries.ListAggregates,
    "aggregate remove host": entries.RemoveHosts,
    "aggregate set": entries.SetAggregate,
    "aggregate show": entries.ShowAggregate,
    "aggregate unset": entries.UnsetAggregate,
    "api": doors.Api,
    "apply": policy.Apply,
    "candidates": topology.Candidates,
    "claim list": claims.ListClaims,
    "confirm": claims.Confirm,
    "db upgrade": upkeep.UpgradeLedger,
    "decision list": explaining.ListDecisions,
    "demo": demo.Demo,
    "explain": explaining.Explain,
    "export": policy.Export,
    "flavor create": entries.CreateFlavor,
    "flavor delete": entries.DeleteFlavor,
    "flavor list": entries.ListFlavors,
    "flavor show": entries.ShowFlavor,
    "hints": explaining.Hints,
    "host delete": hosts.DeleteHost,
    "host disable": hosts.DisableHost,
    "host drain": hosts.DrainHost,
    "host enable": hosts.EnableHost,
    "host list": hosts.ListHosts,
    "host show": hosts.ShowHost,
    "lease cancel": leases.CancelLease,
    "lease create": leases.CreateLease,
    "lease end": leases.EndLease,
    "lease events": leases.ListEvents,
    "lease extend": leases.ExtendLease,
    "lease list": leases.ListLeases,
    "lease show": leases.ShowLease,
    "move begin": placing.BeginMove,
    "move confirm": placing.ConfirmMove,
    "move revert": placing.RevertMove,
    "nova": nova.Nova,
    "opennebula": doors.OpenNebula,
    "policy diff": policy.Diff,
    "policy history": policy.History,
    "policy rollback": policy.Rollback,
    "private allocate": private.Allocate,
    "private list": private.ListPrivate,
    "private release": private.Release,
    "private resize": private.Resize,
    "private set": private.SetStack,
    "release": claims.Release,
    "replay": replay.Replay,
    "select": placing.Select,
    "slurm epilog": doors.SlurmEpilog,
    "slurm prolog": doors.SlurmProlog,
    "slurm sweep": doors.SlurmSweep,
    "stack create": entries.CreateStack,
    "stack delete": entries.DeleteStack,
    "stack list": entries.ListStacks,
    "stack show": entries.ShowStack,
    "status": upkeep.Status,
    "topology": topology.Topology,
    "why": explaining.Why,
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
    family = [name for name in _COMMANDS if name.split()[:1] == argv[:1]]
    typed = (" ".join(argv[:words]) for words in (3, 2, 1) if not family or 1 < words <= len(argv))
    for words in typed:
        if close := difflib.get_close_matches(words, family or _COMMANDS, n=1, cutoff=0.8):
            return f"did you mean {close[0]!r}?"
    return f"there are {', '.join(map(repr, family))}" if family else "see --help"


def main(argv: list[str] | None = None) -> int:
    return Scheduler().run((sys.argv[1:] if argv is None else argv) or ["help"])
