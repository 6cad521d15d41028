"""`candidates`."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from scheduler._cli.arguments import positive
from scheduler._cli.base import Json
from scheduler._cli.showing import Lister

if TYPE_CHECKING:
    from scheduler._client import Client


class Candidates(Lister):
    """List the ways to serve a query, over the whole fleet. It claims nothing."""

    keys = ("number", "allocations")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("query", metavar="QUERY", help="as in 'resources=VCPU:2,PGPU:1'")
        parser.add_argument(
            "--limit", type=positive, metavar="N", help="list no more than this many"
        )

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.candidates(args.query, args.limit)

    def rows(self, answer: list[Json]) -> Iterable[Json]:
        return [{"number": number, "allocations": one} for number, one in enumerate(answer, 1)]
