"""One of the ledger's offers in Placement's terms, and as the conductor takes it."""

from typing import NamedTuple

from scheduler._integrations.nova.api import Json
from scheduler._integrations.nova.compute import Node
from scheduler._integrations.nova.directory import Directory
from scheduler._integrations.nova.objects import RequestSpec, selection
from scheduler._integrations.nova.placement import Holdings, as_request
from scheduler._integrations.nova.survey import Survey

# The conductor looks up a new instance's cell for itself, but needs a UUID here.
_NO_CELL = "ffffffff-ffff-4fff-8fff-ffffffffffff"


class Offer(NamedTuple):
    node: Node
    allocations: Holdings
    #: The providers that serve each request group.
    mappings: dict[str, list[str]]

    @classmethod
    def of(cls, offered: Json, survey: Survey) -> "Offer | None":
        """None if it has a provider that only another gateway has seen so far."""
        uuids = {}
        for path in offered["allocations"]:
            tree = survey.tree_named(path.partition("/")[0])
            if not tree or path not in tree.uuids:
                return None
            uuids[path] = tree.uuids[path]
        node = survey.directory.nodes.get(survey.roots.get(offered["host"], ""))
        allocations = {uuids[path]: amounts for path, amounts in offered["allocations"].items()}
        mappings = {
            group: [uuids[p] for p in paths] for group, paths in offered["mappings"].items()
        }
        return node and cls(node, allocations, mappings)

    def selection(self, spec: RequestSpec, directory: Directory) -> Json:
        request = {"allocations": as_request(self.allocations), "mappings": self.mappings}
        return selection_of(self.node, spec, directory, request)


def selection_of(node: Node, spec: RequestSpec, directory: Directory, request: Json | None) -> Json:
    # Any cell but its own would start a move across cells.
    cell = directory.cell_of(node) or spec.cell or _NO_CELL
    return selection(node, directory.zone_of(node), cell, request)
