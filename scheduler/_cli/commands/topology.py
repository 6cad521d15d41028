"""`topology`."""

import argparse
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from scheduler._cli.base import Json, Lister

if TYPE_CHECKING:
    from scheduler._client import Client


class Topology(Lister):
    """List the zones, rooms and racks, and how many hosts each has."""

    keys = ("level", "name", "within", "host_count")

    def rows(self, client: "Client", args: argparse.Namespace) -> Iterable[Json]:
        return list(_flat(client.list_topology(), ()))


def _flat(domains: list[Json], above: tuple[str, ...]) -> Iterator[Json]:
    for domain in domains:
        yield domain | {"within": " / ".join(above)}
        yield from _flat(domain["children"], (*above, domain["name"]))
