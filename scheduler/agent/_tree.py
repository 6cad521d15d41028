"""Joins the probes' fragments into one tree of providers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from scheduler._model.amounts import MAX_AMOUNT, thousandths, units
from scheduler._model.report import Inventory
from scheduler.agent._fragment import Fragment, Steps


@dataclass
class Branch:
    inventory: dict[str, Inventory] = field(default_factory=dict)
    #: In thousandths.
    used: dict[str, int] = field(default_factory=dict)
    traits: set[str] = field(default_factory=set)
    fault: str = ""
    cgroups: list[str] = field(default_factory=list)

    def use(self, resource_class: str, amount: int) -> None:
        """Whoever sees use sees all of it, so two sightings do not add up."""
        self.used[resource_class] = max(amount, self.used.get(resource_class, 0))


class Tree:
    def __init__(self) -> None:
        self.root = Branch()
        self.branches: dict[Steps, Branch] = {(): self.root}
        self.capabilities: dict[str, Any] = {}
        #: What was said of the machine and has no place in it, for the log.
        self.doubts: list[str] = []

    def holding(self, resource_class: str) -> Iterator[tuple[Steps, Branch]]:
        return ((s, b) for s, b in self.branches.items() if resource_class in b.inventory)

    def add(self, fragment: Fragment) -> None:
        """All but its use. Raises ValueError if two give a provider the same class."""
        self.capabilities |= fragment.capabilities
        for steps, part in fragment.walk():
            branch = self.branches.setdefault(steps, Branch())
            if twice := part.inventory.keys() & branch.inventory.keys():
                raise ValueError(f"{_named(steps)} already has {min(twice)}")
            branch.inventory |= part.inventory
            branch.traits.update(part.traits)
            branch.cgroups += part.cgroups
            branch.fault = branch.fault or part.fault

    def add_use(self, fragment: Fragment) -> None:
        """Once all inventory is there. Raises ValueError for use of what is not."""
        for steps, part in fragment.walk():
            branch = self.branches[steps]
            for name, amount in part.used.items():
                if amount and name not in branch.inventory:
                    raise ValueError(f"used.{name}: {_named(steps)} has no such inventory")
                branch.use(name, thousandths(amount))

    def add_failed(self, outline: Fragment, why: str) -> None:
        """Keep what a failed probe last reported, in such a way that none of it is free."""
        self.capabilities = outline.capabilities | self.capabilities
        for steps, part in outline.walk():
            is_its_own = steps not in self.branches and bool(part.inventory)
            branch = self.branches.setdefault(steps, Branch())
            branch.inventory = part.inventory | branch.inventory
            branch.fault = branch.fault or part.fault or (why if is_its_own else "")
            if not is_its_own:
                # A fault here would also stop what the other probes still vouch for.
                for name in (part.inventory.keys() | part.used.keys()) & branch.inventory.keys():
                    stock = branch.inventory[name]
                    branch.inventory[name] = stock.model_copy(update={"reserved": stock.total})

    def forward_faults(self) -> None:
        """A fault with no inventory under it is meant for a namesake, as on another NUMA node."""
        stocked = {
            steps[:depth]
            for steps, branch in self.branches.items()
            if branch.inventory
            for depth in range(1, len(steps) + 1)
        }
        for steps, branch in self.branches.items():
            if steps and branch.fault and steps not in stocked:
                namesakes = [self.branches[other] for other in stocked if other[-1] == steps[-1]]
                for namesake in namesakes:
                    namesake.fault = namesake.fault or branch.fault
                if not namesakes:
                    self.doubts.append(f"{_named(steps)} has a fault, but no inventory to take out")

    def written(self) -> dict[str, Any]:
        """As in a report."""
        entries: dict[Steps, dict[str, Any]] = {}
        for steps, branch in self.branches.items():
            entry = {
                "inventory": {
                    name: stock.model_dump(exclude_defaults=True)
                    for name, stock in branch.inventory.items()
                },
                "used": {name: min(units(n), MAX_AMOUNT) for name, n in branch.used.items() if n},
                "traits": sorted(branch.traits),
                "fault": branch.fault,
            }
            entries[steps] = {key: value for key, value in entry.items() if value}
            if steps:
                entries[steps] = {"name": steps[-1]} | entries[steps]
                entries[steps[:-1]].setdefault("children", []).append(entries[steps])
        return {"capabilities": self.capabilities, "inventory": {}, "used": {}} | entries[()]


def _named(steps: Steps) -> str:
    return "/".join(steps) or "the host"
