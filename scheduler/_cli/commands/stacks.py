"""The `stack` commands."""

import argparse
from typing import TYPE_CHECKING

from scheduler._cli.arguments import given
from scheduler._cli.base import Json
from scheduler._cli.commands.entries import Create, Named
from scheduler._cli.showing import Edit, Lister, ShowOne

if TYPE_CHECKING:
    from scheduler._client import Client


class CreateStack(Create):
    """Create a stack. For a plugin with options, use a file."""

    section = "stack"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add = parser.add_argument
        add(
            "file",
            nargs="?",
            metavar="FILE",
            help="the stack as in a fleet file; options override it",
        )
        add("--driver", metavar="NAME", help="filter (the default), chance, baremetal or a plugin")
        add("--filter", action="append", metavar="NAME[,NAME...]", help="repeatable")
        add("--weigher", action="append", metavar="NAME[=MULTIPLIER][,...]", help="repeatable")

    def entry(self, args: argparse.Namespace) -> Json:
        stack: Json = {}
        if args.filter:
            stack["filters"] = ",".join(args.filter)
        if args.weigher:
            stack["weighers"] = self._weighers(args.weigher)
        return stack | given(args, ["driver"])

    def _weighers(self, options: list[str]) -> Json:
        from scheduler._model.stacks import pasted

        weighers: Json = {}
        for name, equals, times in (text.partition("=") for o in options for text in pasted(o)):
            if name in weighers:
                self.usage_error(f"--weigher: {name} is given twice")
            weighers[name] = times if equals else {}
        return weighers


class ListStacks(Lister):
    """List the stacks, and the aggregates that use each."""

    keys = ("name", "driver", "filters", "weighers", "aggregates")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_stacks()


class ShowStack(Named, ShowOne):
    """Show a stack."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_stack(args.name)


class DeleteStack(Named, Edit):
    """Delete a stack that no aggregate uses."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.delete_stack(args.name)
