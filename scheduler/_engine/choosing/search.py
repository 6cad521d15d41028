"""Where to look for hosts, and by what rules."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from scheduler._engine.fitting.bounds import ARRANGEMENT, TRAITS
from scheduler._engine.fitting.fitter import Fitter
from scheduler._engine.fleet.columns import Mask
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.stack import Stack
from scheduler._model.needs import Needs
from scheduler._model.request import Instance
from scheduler.errors import InvalidRequest

CAPACITY = "capacity"
GROUP = "group"
STRICT_HINTS = "strict_hints"


class Constraint(NamedTuple):
    #: A plugin, or one of the conditions of every stack.
    by: str
    subject: str = ""

    def __str__(self) -> str:
        return f"{self.by}: {self.subject}" if self.subject else self.by


@dataclass(frozen=True, slots=True)
class Search:
    table: HostTable
    stack: Stack
    scope: Mask
    #: Settles ties. The same draw gives the same order.
    draw: str
    fitter: Fitter
    #: A constraint to do without, to learn whether it is all that stands in the way.
    waived: Constraint | None = None
    #: Hosts that need fewer classes from pools come first, whatever their scores.
    spares_pools: bool = False

    def on(self, table: HostTable) -> "Search":
        """The same search of another table with the same rows, such as an overlay."""
        return replace(self, table=table, fitter=self.fitter.on(table))

    def within(self, hosts: Mask) -> "Search":
        return replace(self, scope=self.scope & hosts)

    def only(self, host: str) -> "Search":
        return self.within(self.table.named([host]))

    def needs_of(self, instance: Instance) -> Needs:
        try:
            needs = instance.needs(self.table.countable)
        except ValueError as problem:
            # It was placed before the spec had a meaning, or under other countable_capabilities.
            raise InvalidRequest(f"instance {instance.uuid!r}: {problem}") from None
        if not self.waived:
            return needs
        if self.waived == Constraint(TRAITS):
            return needs.without_traits
        if self.waived == Constraint(CAPACITY, ARRANGEMENT):
            return needs.without_arrangement
        return needs.without_class(self.waived.subject) if self.waived.by == CAPACITY else needs
