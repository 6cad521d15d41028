"""What all commands have: `--config-file`, a client, warnings, and one-line usage errors."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from cliff import command

from scheduler._cli.escapes import printable

if TYPE_CHECKING:
    from scheduler._client import Client

Json = dict[str, Any]


class Command(command.Command):
    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--config-file",
            action="append",
            metavar="PATH",
            help="repeatable; by default scheduler.conf in ~/.scheduler, ~, /etc/scheduler or /etc",
        )
        self.add_arguments(parser)
        parser.set_defaults(fit_width=True)
        # A script that relied on an abbreviation would break when an option is added.
        parser.allow_abbrev = False

        def one_line(message: str) -> NoReturn:
            parser.exit(2, f"{prog_name}: {printable(message)}; see --help\n")

        parser.error = self.usage_error = one_line  # type: ignore[method-assign]
        return parser

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        pass

    def client(self, args: argparse.Namespace) -> "Client":
        from scheduler._client import Client

        return Client(config_file=args.config_file)

    def warn_if_unconfigured(self, client: "Client") -> None:
        """The likeliest cause of an empty answer is a configuration that was not found."""
        if client._is_on_default_ledger:
            print(
                f"No broker or ledger is configured, so this is from {printable(str(client))}",
                file=self.app.stderr,
            )

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            print(f"warning: {printable(warning)}", file=self.app.stderr)
