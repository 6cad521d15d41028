"""Typed values, parsed and checked once at the edge."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable(cls: type[T]) -> type[T]:
    """A dataclass that only the type checker freezes: a frozen one is slow to make."""
    return dataclass(slots=True)(cls)
