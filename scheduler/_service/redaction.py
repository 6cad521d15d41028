"""Keeps hosts from an end user who may not see them: out of answers, and out of questions.

It goes by where a name can stand. To look for names in the user's own words would tell the user
which of those words are names.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from types import UnionType
from typing import Any, Union, get_args, get_origin
from urllib.parse import unquote

from typing_extensions import is_typeddict

from scheduler._engine.fleet import topology
from scheduler._engine.fleet.attributes import HostAttribute
from scheduler._engine.fleet.table import HostTable
from scheduler._leases.draft import UNPLANNABLE
from scheduler._model.amounts import in_units, thousandths
from scheduler._model.flavor import Flavor
from scheduler._model.request import Request
from scheduler._model.results import Json, Mark, Marks, marks_of
from scheduler._model.specs import HostQuery, capability_path, metadata_key
from scheduler._service.call import Call

FAULT = "one of its devices has failed or gone"


class Redaction:
    """For one call."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._verdicts: dict[str, bool] = {}

    def is_probed_by(self, request: Request) -> bool:
        """Whether it is placed or refused would tell if a name, or a part of one, exists."""
        flavors = request.flavor, *(member.flavor for member in request.instances or ())
        specs = (key for one in flavors if isinstance(one, Flavor) for key in one.extra_specs)
        return bool(
            request.force_hosts
            or request.ignore_hosts
            or _has_a_tree(request.query)
            or any(map(self._is_naming_spec, specs))
            or self._is_naming_hint("query", request.hints.get("query"))
        )

    def is_probed_by_picking(self, wanted: HostQuery) -> bool:
        table = self._call.state.table
        by_level = any(topology.names_hosts(table, level) for level in wanted.topology)
        keys = (key.removeprefix("capabilities:").partition(":")[0] for key in wanted.capabilities)
        return by_level or any(map(self._is_naming, keys))

    def of(self, value: Any, kind: Any) -> Any:
        """A result of this type, with only what its marks let through."""
        if is_typeddict(kind):
            return dict(self._fields(value, marks_of(kind)))
        origin, inner = get_origin(kind), get_args(kind)
        if origin is list:
            return [self.of(item, inner[0]) for item in value]
        if origin is dict and inner[1] is not Any:
            return {key: self.of(item, inner[1]) for key, item in value.items()}
        if isinstance(value, dict) and (shapes := list(filter(is_typeddict, inner))):
            return self.of(value, max(shapes, key=lambda one: len(value.keys() & marks_of(one))))
        for member in inner if origin in (Union, UnionType) else ():
            if get_origin(member) is type(value):
                return self.of(value, member)
        return value

    def _fields(self, result: Json, marks: Marks) -> Iterator[tuple[str, Any]]:
        for key, value in result.items():
            match marks.get(key, (None, None)):
                case Mark.SHOWN, kind:
                    yield key, self.of(value, kind)
                case Mark.SUMMED, _:
                    totals = Counter[str]()
                    for amounts in value.values():
                        totals.update({name: thousandths(n) for name, n in amounts.items()})
                    yield "amounts", in_units(totals)
                case Mark.COUNTED, _:
                    yield "host_count", len(value)
                case Mark.FAULT, _:
                    yield key, value and FAULT
                case Mark.RISK, _:
                    yield key, UNPLANNABLE if str(value).startswith(UNPLANNABLE) else value
                case Mark.REQUEST, _:
                    yield key, self._request(value)
                case Mark.SPECS, _:
                    yield key, self._specs(value)

    def _request(self, request: Json) -> Json:
        """Or one of its instances."""
        shown = {k: v for k, v in request.items() if k not in ("force_hosts", "ignore_hosts")}
        if _has_a_tree(shown.get("query")):
            del shown["query"]
        if isinstance(flavor := shown.get("flavor"), dict) and flavor.get("extra_specs"):
            shown["flavor"] = flavor | {"extra_specs": self._specs(flavor["extra_specs"])}
        if hints := shown.get("hints"):
            shown["hints"] = {k: v for k, v in hints.items() if not self._is_naming_hint(k, v)}
        if members := shown.get("instances"):
            shown["instances"] = list(map(self._request, members))
        return shown

    def _specs(self, specs: Json) -> Json:
        return {key: value for key, value in specs.items() if not self._is_naming_spec(key)}

    def _is_naming_spec(self, key: str) -> bool:
        path = capability_path(key)
        if key.startswith("in_tree") or (path and self._is_naming(path[0])):
            return True
        return _labels_by_name(self._call.state.table, metadata_key(key) or "")

    def _is_naming_hint(self, name: str, value: object) -> bool:
        if name != "query":
            return name == "filters"  # a filter's options may be anything
        if isinstance(value, str):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        return any(self._is_naming(key) for one in _variables(value) for key in one.split(".")[:2])

    def _is_naming(self, capability: str) -> bool:
        if capability not in self._verdicts:
            reading = HostAttribute(self._call.state.table, (capability,))
            self._verdicts[capability] = reading.names_hosts
        return self._verdicts[capability]


def _labels_by_name(table: HostTable, key: str) -> bool:
    """Whether some aggregate's value for this metadata key is the names of its own hosts."""

    def is_named(entry: str, value: str) -> bool:
        return bool((host := table.get(entry)) and host.is_named_in(value))

    return table.membership.sets(key) and any(
        all(is_named(entry, one.metadata[key]) for entry in one.hosts)
        for one in table.policy.aggregates.values()
        if one.hosts and key in one.metadata
    )


def _has_a_tree(query: str | None) -> bool:
    return "in_tree" in unquote(query or "")


def _variables(condition: object) -> Iterator[str]:
    left = [condition]
    while left:
        if isinstance(term := left.pop(), list):
            left += term
        elif isinstance(term, str) and term.startswith("$"):
            yield term[1:]
