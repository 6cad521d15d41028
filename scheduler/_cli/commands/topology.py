"""`topology`."""

import argparse
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from scheduler._cli.base import Json
from scheduler._cli.showing import Lister

if TYPE_CHECKING:
    from scheduler._client import Client


class Topology(Lister):
    """List the zones, rooms and racks, and how many hosts each has."""

    keys = ("level", "name", "within", "host_count")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_topology()

    def rows(self, answer: list[Json]) -> Iterable[Json]:
        return _flat(answer, ())


def _flat(domains: list[Json], above: tuple[str, ...]) -> Iterator[Json]:
    for domain in domains:
        yield domain | {"within": " / ".join(above)}
        yield from _flat(domain["children"], (*above, domain["name"]))
