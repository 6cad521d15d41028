"""Nova's JsonFilter: a hint such as `["and", [">=", "$free_ram_mb", 1024], ["=", "$os", "x"]]`."""

import json
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from scheduler._engine.fleet.attributes import HostAttribute
from scheduler._engine.fleet.columns import Mask
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins.base import Check, ColumnFilter
from scheduler._model.input.limits import MAX_COLUMNS
from scheduler._model.request import Instance
from scheduler._model.specs import comparable, is_version
from scheduler.errors import InvalidRequest

# Each term costs a pass over the fleet, and any user may send a query.
_MAX_TERMS = 200
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "in": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_CONNECTIVES = ("and", "or", "not")


class JsonFilter(ColumnFilter):
    def describe_hints(self) -> list[dict[str, Any]]:
        description = 'A condition on the host, in JSON, such as [">=", "$free_ram_mb", 1024].'
        schema = {"type": ["string", "array"]}
        return [{"name": "query", "description": description, "schema": schema}]

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        if query := instance.hints.get("query"):
            try:
                passes = _Query(table).holds(json.loads(query) if isinstance(query, str) else query)
            except (ValueError, OverflowError, RecursionError) as problem:
                raise InvalidRequest(f"request.hints.query: {problem}") from None
            yield Check(passes, "failing the query hint", lambda _: "fails the query hint")


class _Query:
    def __init__(self, table: HostTable) -> None:
        self._table = table
        self._terms = 0
        self._names: set[str] = set()

    def holds(self, query: object) -> Mask:
        if not isinstance(query, list):
            raise ValueError(f"a condition is a list, unlike {json.dumps(query)[:40]}")
        everywhere = np.ones(len(self._table.hosts), np.bool_)
        if not query:
            return everywhere
        symbol, *operands = query
        self._terms += len(query)
        if self._terms > _MAX_TERMS:
            raise ValueError(f"has more than {_MAX_TERMS} terms")
        if symbol in _CONNECTIVES:
            parts = [self._truth(operand) for operand in operands]
        elif isinstance(symbol, str) and symbol in _COMPARISONS:
            if len(operands) < 2:
                raise ValueError(f"{symbol!r} needs two operands or more")
            first, *others = map(self._operand, operands)
            parts = [_compare(_COMPARISONS[symbol], first, other) for other in others]
        else:
            known = ", ".join([*_COMPARISONS, *_CONNECTIVES])
            raise ValueError(f"{json.dumps(symbol)[:40]} is no operator: there are {known}")
        if symbol in ("or", "in"):
            return reduce(operator.or_, parts, ~everywhere)
        all_hold = reduce(operator.and_, parts, everywhere)
        return ~all_hold if symbol == "not" else all_hold

    def _truth(self, raw: object) -> Any:
        return np.asarray(self._operand(raw)).astype(np.bool_)

    def _operand(self, raw: object) -> Any:
        """A constant, or an array with a value for each host."""
        if isinstance(raw, list):
            return self.holds(raw)
        if not (isinstance(raw, str) and raw.startswith("$")):
            return np.array(raw, object)
        self._names.add(raw)
        if len(self._names) > MAX_COLUMNS:
            raise ValueError(f"has more than {MAX_COLUMNS} variables")
        path = tuple(raw[1:].split("."))
        # Nova keeps what a node adds under `stats`.
        is_scoped = len(path) > 1 and path[0] in ("stats", "capabilities")
        return HostAttribute(self._table, path[1:] if is_scoped else path).values()


def _compare(holds: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if all(side.dtype != object or _is_number(side) for side in (left, right)):
        return holds(left.astype(np.float64), right.astype(np.float64))

    def one(a: object, b: object) -> bool:
        if holds is not operator.eq and any(is_version(str(side)) for side in (a, b)):
            a, b = comparable(str(a), str(b)) or (a, b)
        try:
            return a is not None and b is not None and bool(holds(a, b))
        except TypeError:
            return False  # such as text against a number

    return np.asarray(np.frompyfunc(one, 2, 1)(left, right)).astype(np.bool_)


def _is_number(side: Any) -> bool:
    return side.ndim == 0 and isinstance(side.item(), int | float)
