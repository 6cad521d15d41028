"""`hints`."""

import argparse
from typing import TYPE_CHECKING

from scheduler._cli.base import Json
from scheduler._cli.files import File
from scheduler._cli.showing import Lister
from scheduler.errors import InvalidRequest

if TYPE_CHECKING:
    from scheduler._client import Client


class Hints(Lister):
    """List the hints that you can use, with the values that each takes."""

    keys = ("name", "kind", "description", "schema", "plugin", "aggregates")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("aggregate", nargs="?", metavar="AGGREGATE", help="the default is all")
        parser.add_argument("--request", metavar="FILE", help="only where this would be routed")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        file = File(args.request, InvalidRequest)
        with file.blamed("request"):
            return client.describe_hints(args.aggregate, file.value if args.request else None)
