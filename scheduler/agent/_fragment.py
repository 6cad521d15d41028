"""What one probe says of the machine: a report, but for the parts that others give."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from scheduler._model.amounts import ClassName, Quantity
from scheduler._model.input.parsing import Name, NameSet, Properties, Text, Value
from scheduler._model.report import Inventory

#: As in a selection.
Allocations = dict[str, dict[ClassName, Quantity]]
Instances = dict[Name, Allocations]
#: The names that lead from the host down to a provider.
Steps = tuple[str, ...]


class _Facts(Value):
    inventory: dict[ClassName, Inventory] = Field(default_factory=dict)
    used: dict[ClassName, Quantity] = Field(default_factory=dict)
    traits: NameSet = ()
    fault: Annotated[Text, BeforeValidator(lambda fault: fault or "")] = ""
    #: The control group of each process that uses it, or "" where that is not known.
    cgroups: tuple[Text, ...] = ()
    children: tuple["Part", ...] = ()

    def walk(self, steps: Steps = ()) -> Iterator[tuple[Steps, "_Facts"]]:
        yield steps, self
        for child in self.children:
            yield from child.walk((*steps, child.name))

    def _outlined(self) -> dict[str, Any]:
        return {
            "used": dict.fromkeys(self.used, 0),
            "traits": (),
            "cgroups": (),
            "children": tuple(part.model_copy(update=part._outlined()) for part in self.children),
        }


class Part(_Facts):
    name: Name


class Fragment(_Facts):
    capabilities: Properties = Field(default_factory=dict)
    instances: Instances | None = None

    def outline(self) -> Self:
        """What is still worth saying once its probe has failed: the names, without the readings."""
        # A null fails every spec. A key that no host reports any more would not filter at all.
        unknown = {
            "capabilities": dict.fromkeys(self.capabilities),
            "instances": self.instances and {},
        }
        return self.model_copy(update=self._outlined() | unknown)
