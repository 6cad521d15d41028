"""A flavor: the amounts that an instance takes, and what it needs of its host."""

import math
from typing import Self

from pydantic import Field, model_validator

from scheduler.model.amounts import (
    DISK_GB,
    MEMORY_MB,
    ONE,
    VCPU,
    Amounts,
    Countable,
    Whole,
    thousandths,
    whole_or_share,
)
from scheduler.model.parsing import Name, Text, Value
from scheduler.model.specs import capability_path, metadata_key, parse_requirement, to_number


class Flavor(Value):
    name: Name | None = None
    vcpus: Whole = 0
    memory_mb: Whole = 0
    root_gb: Whole = 0
    ephemeral_gb: Whole = 0
    swap: Whole = 0
    extra_specs: dict[Name, Text] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _specs_parse(self) -> Self:
        for key, text in self.extra_specs.items():
            try:
                if capability_path(key) or metadata_key(key):
                    parse_requirement(text)
            except ValueError as problem:
                raise ValueError(f"extra_specs.{key}: {problem}") from None
        return self

    def demand(self, countable: Countable) -> Amounts:
        """What one instance claims. Raises ValueError for a count that cannot be claimed."""
        counted: Amounts = {}
        for key, text in self.extra_specs.items():
            resource_class = counted_class(key, countable)
            if resource_class is None:
                continue
            try:
                amount = _count(text)
            except ValueError as problem:
                raise ValueError(f"extra_specs.{key}: {problem}") from None
            if counted.setdefault(resource_class, amount) != amount:
                raise ValueError(f"extra_specs.{key}: another key asks for a different amount")
        disk_gb = self.root_gb + self.ephemeral_gb + math.ceil(self.swap / 1024)
        own = {VCPU: self.vcpus * ONE, MEMORY_MB: self.memory_mb * ONE, DISK_GB: disk_gb * ONE}
        # Counted classes lead: they are the scarce ones, so a refusal should blame them first.
        amounts = {name: counted.get(name, 0) + own.get(name, 0) for name in (*counted, *own)}
        return {name: amount for name, amount in amounts.items() if amount}


def counted_class(key: str, countable: Countable) -> str | None:
    """The resource class that an extra spec asks for, if its key is countable."""
    return countable.get(key.removeprefix("capabilities:"))


def _count(text: str) -> int:
    requirement = parse_requirement(text)
    amount = to_number(requirement.operands[0])
    if amount is None or requirement.operator not in ("", "=", "==", ">="):
        raise ValueError(f"is an amount to claim, written as '2', '= 2' or '>= 2', not {text!r}")
    return thousandths(whole_or_share(amount))
