"""Matches a flavor's extra specs against what hosts report."""

import json
from collections.abc import Iterator

from scheduler.engine.host import Host
from scheduler.engine.plugins import Check, ColumnFilter
from scheduler.engine.table import HostTable
from scheduler.model.flavor import counted_class
from scheduler.model.request import Instance
from scheduler.model.specs import capability_path, parse_requirement, to_number


class ComputeCapabilitiesFilter(ColumnFilter):
    """Reads `capabilities:a:b` specs, and an unscoped one once any host reports its key."""

    def reads_extra_spec(self, key: str, table: HostTable) -> bool:
        if counted_class(key, table.countable):
            return False  # claimed, in every stack, rather than compared
        return key.startswith("capabilities:") or (":" not in key and table.is_reported(key))

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        for key, text in instance.flavor.extra_specs.items():
            if self.reads_extra_spec(key, table) and (path := capability_path(key)):
                yield _check(table, path, text)


def _check(table: HostTable, path: tuple[str, ...], text: str) -> Check:
    requirement = parse_requirement(text)
    name = ":".join(path)

    def why(host: Host) -> str:
        value = _lookup(host, path)
        if value is None:
            return f"does not report {name} (wanted {text!r})"
        not_a_number = requirement.is_numeric and to_number(value) is None
        return f"{name} is {value!r}{', not a number' if not_a_number else ''} (wanted {text!r})"

    values = table.facts(("capability", path), lambda host: _lookup(host, path))
    passes = values.where(text, lambda value: value is not None and requirement.matches(value))
    return Check(passes, lambda _: f"without {name} {text!r} (ComputeCapabilitiesFilter)", why)


def _lookup(host: Host, path: tuple[str, ...]) -> str | None:
    value: object = host.facts
    for step in path:
        if isinstance(value, str):
            # Nova's nodes send nested capabilities, such as cpu_info, as JSON text.
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                return None
        value = value.get(step) if isinstance(value, dict) else None
    return None if value is None else str(value)
