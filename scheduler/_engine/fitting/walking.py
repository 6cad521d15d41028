"""Depth first without recursion, since a query may be thousands of choices deep."""

from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def leaves(start: T, branches: Callable[[T], Iterator[T] | None]) -> Iterator[T]:
    """Every node for which `branches` is None, as lazily as they are asked for."""
    stack = [iter([start])]
    while stack:
        for node in stack[-1]:
            if (below := branches(node)) is None:
                yield node
            else:
                stack.append(below)
                break
        else:
            stack.pop()
