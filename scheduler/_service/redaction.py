"""Keeps hosts from an end user who may not see them: out of answers, and out of questions.

It goes by where a name can stand. To look for names in the user's own words would tell the user
which of those words are names.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from scheduler._engine.fleet import topology
from scheduler._engine.fleet.readings import Reading
from scheduler._engine.fleet.table import HostTable
from scheduler._leases.steps import UNPLANNABLE
from scheduler._model.amounts import in_units, thousandths
from scheduler._model.flavor import Flavor
from scheduler._model.host_query import HostQuery
from scheduler._model.request import Request
from scheduler._model.specs import capability_path, metadata_key
from scheduler._service.call import Call

FAULT = "one of its devices has failed or gone"
_DROPPED = {"host", "alternates", "offers", "vanished", "force_hosts", "ignore_hosts"}
# Other keys hold no hosts, or hold the user's own words, in which a `host` means something else.
_ENTERED = {"selections", "lease", "request", "instances", "flavor"}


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

    def of(self, answer: Any) -> Any:
        if isinstance(answer, list):
            return list(map(self.of, answer))
        if not isinstance(answer, dict):
            return answer
        shown = {
            key: self.of(value) if key in _ENTERED else value
            for key, value in answer.items()
            if key not in _DROPPED
        }
        if "allocations" in shown:
            totals = Counter[str]()
            for amounts in shown.pop("allocations").values():
                totals.update({name: thousandths(amount) for name, amount in amounts.items()})
            shown["amounts"] = in_units(totals)
        if "hosts" in shown:
            shown["host_count"] = len(shown.pop("hosts"))
        if shown.get("fault"):
            shown["fault"] = FAULT
        for key in ("at_risk", "reason"):
            # What follows may be a plugin's own words.
            if str(shown.get(key)).startswith(UNPLANNABLE):
                shown[key] = UNPLANNABLE

        # An operator may have written these for the project.
        if _has_a_tree(shown.get("query")):
            del shown["query"]
        if specs := shown.get("extra_specs"):
            shown["extra_specs"] = {k: v for k, v in specs.items() if not self._is_naming_spec(k)}
        if hints := shown.get("hints"):
            shown["hints"] = {k: v for k, v in hints.items() if not self._is_naming_hint(k, v)}
        return shown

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
            reading = Reading(self._call.state.table, (capability,))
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
