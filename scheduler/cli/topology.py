"""`candidates` and `topology`."""

import argparse
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from scheduler.cli.base import Json, Lister

if TYPE_CHECKING:
    from scheduler.client import Client


class Candidates(Lister):
    """List the ways to serve a query, over the whole fleet. It claims nothing."""

    keys = ("number", "allocations")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("query", metavar="QUERY", help="as in 'resources=VCPU:2,PGPU:1'")
        parser.add_argument("--limit", metavar="N", help="list no more than this many")

    def rows(self, client: "Client", args: argparse.Namespace) -> Iterable[Json]:
        found = client.candidates(args.query, args.limit)
        return [{"number": number, "allocations": one} for number, one in enumerate(found, 1)]


class Topology(Lister):
    """List the zones, rooms and racks, and how many hosts each has."""

    keys = ("level", "name", "within", "host_count")

    def rows(self, client: "Client", args: argparse.Namespace) -> Iterable[Json]:
        return list(_flat(client.list_topology(), ()))


def _flat(domains: list[Json], above: tuple[str, ...]) -> Iterator[Json]:
    for domain in domains:
        yield domain | {"within": " / ".join(above)}
        yield from _flat(domain["children"], (*above, domain["name"]))
