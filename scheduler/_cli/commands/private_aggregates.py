"""The `private` commands, on whole hosts that one project has to itself."""

import argparse

from scheduler._cli.arguments import given
from scheduler._cli.base import Argument, Json
from scheduler._cli.commands.hosts import condition_arguments, conditions_of
from scheduler._cli.commands.leases import DURATION_HELP, START
from scheduler._cli.output import Lister, ShowOne

_NAME = Argument("name", "NAME", "the private aggregate")


class Allocate(ShowOne, name="private allocate"):
    """Give a project whole, empty hosts as a private aggregate."""

    arguments = (
        _NAME,
        Argument("--project", "ID", dest="project_id", required=True),
        Argument("--count", "N", "how many hosts", required=True),
        Argument("--stack", "NAME", "by default, that of the aggregate they come from"),
        START,
        Argument("--duration", help=f"{DURATION_HELP}; by default, until they are released"),
        condition_arguments(),
    )

    def answer(self, args: argparse.Namespace) -> Json:
        return self.client.allocate_hosts(**given(args, self.passed()), **conditions_of(self, args))


class ShowPrivate(ShowOne, name="private show"):
    """Show a private aggregate."""

    call = "get_private_aggregate"
    arguments = (_NAME,)


class Resize(ShowOne, name="private resize"):
    """Take more hosts of the same kind, or give back empty ones."""

    call = "resize_private_aggregate"
    arguments = (_NAME, Argument("--count", "N", "how many hosts it is to have", required=True))


class Release(ShowOne, name="private release"):
    """Give back some hosts of a private aggregate, or all of it."""

    arguments = (_NAME, Argument("hosts", "HOST", "by default, all", nargs="*"))

    def answer(self, args: argparse.Namespace) -> Json:
        return self.client.release_hosts(args.name, args.hosts or None)


class SetStack(ShowOne, name="private set"):
    """Assign a stack to a private aggregate."""

    call = "update_private_aggregate"
    arguments = (_NAME, Argument("--stack", "NAME", required=True))


class ListPrivate(Lister, name="private list"):
    """List the private aggregates."""

    call = "list_private_aggregates"
    keys = ("name", "project_id", "state", "hosts", "stack", "start", "end", "lease_id", "at_risk")
