"""Hosts and aggregates that another system owns, such as Placement, and that a gateway copies."""

import re
from dataclasses import dataclass
from typing import Self, TypeVar

from pydantic import Field, model_validator

from scheduler._model.amounts import ClassName, Whole
from scheduler._model.input.parsing import IdSet, Name, Text, Value
from scheduler._model.report import Provider, Report

P = TypeVar("P", bound=Provider)

_PCI_ADDRESS = re.compile("([0-9a-f]{4})[:_]([0-9a-f]{2})[:_]([0-9a-f]{2})[._]([0-7])")


@dataclass(frozen=True, slots=True)
class Mirror:
    """What the ledger keeps of a mirrored host."""

    report: Report
    down: bool = False
    disabled: str | None = None
    #: When it last changed. What was read before that must not replace it.
    revision: int = 0

    def with_health(self, own: Report | None) -> Report:
        """Its providers, with the faults that the host's `own` report gives them."""
        faults = {
            key: fault
            for _, provider, fault in (own.walk() if own else ())
            if fault
            for key in _keys(provider.name, self.report.name)
        }
        return _faulted(self.report, self.report.name, faults) if faults else self.report


class Consumer(Value):
    id: Name
    #: On this host alone, by path.
    allocations: dict[Text, dict[ClassName, Whole]]


class MirroredHost(Value):
    """A host or a pool, as a gateway has just read it."""

    #: A pool's has `used`. A host's use is that of its consumers.
    report: Report
    down: bool = False
    disabled: Text | None = None
    consumers: tuple[Consumer, ...] = ()
    #: The claims that were active before it was read. It can know nothing of later ones.
    known_claims: IdSet = ()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        self.report.check_extent()
        if len({consumer.id for consumer in self.consumers}) < len(self.consumers):
            raise ValueError("consumers: one is listed twice")
        return self


class MirroredAggregate(Value):
    hosts: IdSet = ()
    metadata: dict[Name, Text] = Field(default_factory=dict)
    #: It outranks the stack that an operator gives here.
    stack: Name | None = None


def _keys(name: str, host: str) -> list[object]:
    """What two systems' names for one device may have in common."""
    addresses = _PCI_ADDRESS.findall(name.lower())
    return [name.removeprefix(f"{host}_"), *addresses]


def _faulted(provider: P, host: str, faults: dict[object, str]) -> P:
    fault = next(filter(None, map(faults.get, _keys(provider.name, host))), provider.fault)
    children = tuple(_faulted(child, host, faults) for child in provider.children)
    return provider.model_copy(update={"fault": fault, "children": children})
