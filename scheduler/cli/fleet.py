"""`apply`, `host list`, `host show` and `db upgrade`."""

import argparse
import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from scheduler.cli.base import Command, Json, Lister, ShowOne, read_document
from scheduler.errors import InvalidPolicy

if TYPE_CHECKING:
    from scheduler.client import Client


class Apply(ShowOne):
    """Create or replace the stacks, aggregates, flavors and hosts of a fleet file."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE", help="YAML or JSON; - for standard input")
        parser.add_argument(
            "--prune", action="store_true", help="remove all other stacks, aggregates and flavors"
        )

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        fleet = read_document(args.file, InvalidPolicy)
        try:
            answer = client.apply(fleet, args.prune)
        except InvalidPolicy as problem:
            raise InvalidPolicy(f"{args.file}: {problem}") from None
        self.warn(answer.pop("warnings"))
        return answer


class ListHosts(Lister):
    """List the hosts, and what is free on each."""

    keys = ("name", "up", "disabled", "aggregates", "free")

    def rows(self, client: "Client", args: argparse.Namespace) -> Iterable[Json]:
        return client.list_hosts()


class ShowHost(ShowOne):
    """Show a host's capabilities and providers."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", metavar="HOST")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_host(args.name)


class UpgradeLedger(Command):
    """Create the ledger's tables, or bring them to this release's format."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from scheduler import config
        from scheduler.ledger.database import Database
        from scheduler.ledger.upgrade import upgrade

        url = config.ledger_url(config.load(parsed_args.config_file))
        with contextlib.closing(Database(url)) as database:
            before, after = upgrade(database)
        state = "is already at" if before == after else "is now at"
        print(f"The ledger at {database.name} {state} format {after}.", file=self.app.stdout)
