"""A value of each host, by name: a capability, a free count, or a part of Nova's host state."""

import json
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler._engine.fleet.columns import CodedColumn, Mask, Numbers
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._model.amounts import DISK_GB, MAX_AMOUNT, MEMORY_MB, ONE, VCPU, units
from scheduler._model.specs import parse_requirement, to_number

#: A capability's key, and then the keys inside it.
Path = tuple[str, ...]
_IDENTITIES = "host", "host_ip", "hypervisor_hostname"


def _total(host: Host, resource_class: str) -> int:
    return sum(s.inventory.total for s in host.usages_in(resource_class) if not s.fault) * ONE


def _used(host: Host, resource_class: str) -> int:
    usages = host.usages_in(resource_class)
    return sum(s.inventory.reserved * ONE + s.used for s in usages if not s.fault)


def _io_ops(host: Host) -> int:
    # As in Nova, each instance placed earlier in the same request is one more build.
    reported = to_number(str(host.facts.get("num_io_ops"))) or 0
    reported = max(-MAX_AMOUNT, min(reported, MAX_AMOUNT))
    return round((reported + sum(claim.state == "trial" for claim in host.claims.values())) * ONE)


#: In thousandths. These move with claims.
COMPUTED: dict[str, Callable[[Host], int]] = {
    "free_ram_mb": lambda host: _total(host, MEMORY_MB) - _used(host, MEMORY_MB),
    "free_disk_mb": lambda host: (_total(host, DISK_GB) - _used(host, DISK_GB)) * 1024,
    "total_usable_ram_mb": lambda host: _total(host, MEMORY_MB),
    "total_usable_disk_gb": lambda host: _total(host, DISK_GB),
    "vcpus_total": lambda host: _total(host, VCPU),
    "vcpus_used": lambda host: _used(host, VCPU),
    "num_instances": lambda host: host.instance_count * ONE,
    "num_io_ops": _io_ops,
}


class HostAttribute:
    def __init__(self, table: HostTable, name: str | Path) -> None:
        """A name is a key, or keys joined by colons as in `cpu_info:vendor`."""
        self._table = table
        self._path = tuple(name.split(":")) if isinstance(name, str) else name
        self.name = ":".join(self._path)
        #: Whether claims change it, in which case it is a number or nothing.
        self.is_live = self.name in COMPUTED or self.name in table.countable

    @property
    def is_known(self) -> bool:
        """Whether the name means something for any host."""
        return self.is_live or self.name == "host" or self._table.is_reported(self._path[0])

    @property
    def names_hosts(self) -> bool:
        """Whether it tells which host is which: by its meaning, or since a name is in its value."""
        if (key := self._path[0]) in _IDENTITIES or not self._table.is_reported(key):
            return key in _IDENTITIES

        def if_named(host: Host) -> tuple[bool, str]:
            return host.is_named_in(value := host.facts.get(key)), str(value)

        values = self._table.facts(("names", key), if_named).distinct(self._table.present())
        # A value that other hosts have too is a kind of host, after which one was named.
        kinds = {value for is_named, value in values if not is_named}
        return any(value not in kinds for _, value in values)

    def wanted(self, spec: str) -> str:
        """For a refusal, which names no host."""
        return f"the {self.name} that is asked for" if self.names_hosts else f"{self.name} {spec!r}"

    def of(self, host: Host) -> object:
        """The value, or None if the host has none."""
        return _value(self._path, host)

    def text(self, host: Host) -> str | None:
        value = self.of(host)
        return None if value is None else str(value)

    def where(self, question: Hashable, holds: Callable[[object], bool]) -> Mask:
        """The hosts that have a value, and one that `holds`. Equal `question`s mean one test."""
        if self.is_live:
            distinct, codes = np.unique(self.numbers(), return_inverse=True)
            verdicts = [holds(units(round(number * ONE))) for number in distinct]
            return np.array(verdicts, np.bool_).take(codes)
        return self._coded().where(
            question, lambda text: text != "null" and holds(json.loads(text))
        )

    def matching(self, spec: str) -> Mask:
        """The hosts whose value satisfies an extra spec."""
        return self.where(("spec", spec), partial(parse_requirement(spec).matches, key=self.name))

    def numbers(self) -> Numbers:
        """NaN for a host whose value is missing, or is no number."""
        if self.is_live:
            value = partial(_value, self._path)
            return self._table.numbers(("live", self.name), lambda host: _number(value(host)))
        return self._coded().map("number", lambda text: _number(json.loads(text)))

    def values(self) -> NDArray[Any]:
        """Each host's value as it was reported, with its type."""
        return self.numbers() if self.is_live else self._coded().objects("value", json.loads)

    def _coded(self) -> CodedColumn[str]:
        if not self.is_known:
            # Callers choose the names, and each new column costs a pass over the fleet.
            return self._table.facts("nothing", lambda _: "null")
        # As JSON, since a list cannot be hashed, and 1 and true must stay apart.
        value = partial(_value, self._path)
        return self._table.facts(("reading", self._path), lambda host: json.dumps(value(host)))


def _value(path: Path, host: Host) -> object:
    name = ":".join(path)
    if resource_class := host.countable.get(name):
        return units(host.free(resource_class))
    if name in COMPUTED:
        return units(COMPUTED[name](host))
    if name == "host":
        return host.facts.get("host", host.name)
    value: object = host.facts
    for step in path:
        if isinstance(value, str):
            # Nova's nodes send nested capabilities, such as cpu_info, as JSON text.
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                return None
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _number(value: object) -> float:
    number = to_number(str(value))
    return math.nan if number is None else number
