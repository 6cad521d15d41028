"""What the `aggregate`, `stack` and `flavor` commands share."""

import abc
import argparse
from typing import TYPE_CHECKING, ClassVar

from scheduler._cli.base import Command, Json
from scheduler._cli.files import File
from scheduler._cli.showing import Edit
from scheduler.errors import InvalidPolicy

if TYPE_CHECKING:
    from scheduler._client import Client


class Named(Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME")


class Create(Named, Edit):
    section: ClassVar[str]

    @abc.abstractmethod
    def entry(self, args: argparse.Namespace) -> Json: ...

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--replace", action="store_true", help="replace it whole if it exists")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        file = File(getattr(args, "file", None), InvalidPolicy, (f"{self.section}s", args.name))
        entry = file.value | self.entry(args)
        with file.blamed(f"{self.section}s.{args.name}", entry):
            if args.replace:
                return client.apply({f"{self.section}s": {args.name: entry}})
            return dict(getattr(client, f"create_{self.section}")(args.name, entry))
