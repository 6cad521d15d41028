"""The `private` commands, on whole hosts that one project has to itself."""

import argparse
from typing import TYPE_CHECKING

from scheduler._cli.base import Json
from scheduler._cli.commands.hosts import HostConditions
from scheduler._cli.commands.leases import DURATION_HELP, START_HELP
from scheduler._cli.output import Lister, ShowOne

if TYPE_CHECKING:
    from scheduler._client import Client


class _PrivateCommand(ShowOne):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the private aggregate")


class Allocate(HostConditions, _PrivateCommand):
    """Give a project whole, empty hosts as a private aggregate."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add = parser.add_argument
        add("--project", required=True, metavar="ID")
        add("--count", required=True, metavar="N", help="how many hosts")
        add("--stack", metavar="NAME", help="by default, that of the aggregate they come from")
        add("--start", default="now", metavar="TIME", help=START_HELP)
        add("--duration", help=f"{DURATION_HELP}; by default, until they are released")
        self.add_conditions(parser)

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.allocate_hosts(
            args.name,
            args.project,
            args.count,
            **self.conditions(args),
            stack=args.stack,
            start=args.start,
            duration=args.duration,
        )


class ShowPrivate(_PrivateCommand):
    """Show a private aggregate."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_private_aggregate(args.name)


class Resize(_PrivateCommand):
    """Take more hosts of the same kind, or give back empty ones."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--count", required=True, metavar="N", help="how many hosts it is to have"
        )

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.resize_private_aggregate(args.name, args.count)


class Release(_PrivateCommand):
    """Give back some hosts of a private aggregate, or all of it."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("hosts", nargs="*", metavar="HOST", help="by default, all")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.release_hosts(args.name, args.hosts or None)


class SetStack(_PrivateCommand):
    """Assign a stack to a private aggregate."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--stack", required=True, metavar="NAME")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.update_private_aggregate(args.name, args.stack)


class ListPrivate(Lister):
    """List the private aggregates."""

    keys = ("name", "project_id", "state", "hosts", "stack", "start", "end", "lease_id", "at_risk")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_private_aggregates()
