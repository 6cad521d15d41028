"""The `flavor` commands."""

import argparse
from typing import TYPE_CHECKING

from scheduler._cli.base import Json
from scheduler._cli.commands.entries import Create, Named
from scheduler._cli.requests import add_flavor_arguments, flavor_of
from scheduler._cli.showing import Edit, Lister, ShowOne

if TYPE_CHECKING:
    from scheduler._client import Client


class CreateFlavor(Create):
    """Create a flavor."""

    section = "flavor"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add_flavor_arguments(parser)

    def entry(self, args: argparse.Namespace) -> Json:
        return flavor_of(args, {})


class ListFlavors(Lister):
    """List the flavors."""

    keys = ("name", "vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "extra_specs")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_flavors()


class ShowFlavor(Named, ShowOne):
    """Show a flavor."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_flavor(args.name)


class DeleteFlavor(Named, Edit):
    """Delete a flavor. Instances of it keep their claims."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.delete_flavor(args.name)
