"""Describes this machine as a host report."""

import socket
from collections.abc import Mapping
from typing import Any

import psutil
from oslo_config import cfg

from scheduler.errors import InvalidConfig, InvalidRequest
from scheduler.model.amounts import DISK_GB, MEMORY_MB, VCPU, thousandths, units
from scheduler.model.report import parse_broadcast

#: Each instance's `allocations`, as in its selection.
Instances = Mapping[str, Mapping[str, Mapping[str, float]]]

_MB, _GB = 2**20, 2**30
# Use flickers all the time. Only a move of this much of the total counts as a change.
_NOTICEABLE = 0.02


class Machine:
    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._options = options = conf.agent
        self.name: str = options.host or socket.gethostname()
        self._countable = conf.scheduler.countable_capabilities
        self._capabilities = {**conf.instance_type_extra_specs, **options.instance_type_extra_specs}
        self._devices = {
            resource_class: _total(key, self._capabilities.pop(key))
            for key, resource_class in self._countable.items()
            if key in self._capabilities
        }
        if triples := [entry.split(":") for entry in options.supported_instances]:
            if any(len(triple) != 3 or not all(triple) for triple in triples):
                raise InvalidConfig("[agent] supported_instances: each must be like x86_64:kvm:hvm")
            self._capabilities["supported_instances"] = triples
        self._last_seen: dict[str, int] = {}
        try:
            parse_broadcast(self.describe(None), self._countable)
        except OSError as problem:
            raise InvalidConfig(f"[agent] disk_path: {problem}") from None
        except InvalidRequest as problem:
            raise InvalidConfig(f"the [agent] options make a bad {problem}") from None

    def describe(self, instances: Instances | None) -> dict[str, Any]:
        """The report as of now. `instances` is None if nobody has said what is defined here."""
        options = self._options
        memory, disk = psutil.virtual_memory(), psutil.disk_usage(options.disk_path)
        inventory = {
            VCPU: _stock(
                psutil.cpu_count() or 1, options.reserved_cpus, options.cpu_allocation_ratio
            ),
            MEMORY_MB: _stock(
                memory.total // _MB, options.reserved_memory_mb, options.ram_allocation_ratio
            ),
            DISK_GB: _stock(
                disk.total // _GB, options.reserved_disk_gb, options.disk_allocation_ratio
            ),
            **{name: _stock(total, 0, 1.0) for name, total in self._devices.items()},
        }
        seen = {
            MEMORY_MB: self._use(MEMORY_MB, inventory[MEMORY_MB], memory.available // _MB),
            DISK_GB: self._use(DISK_GB, inventory[DISK_GB], disk.free // _GB),
        }
        # An instance counts in full, however little of its memory and disk it has touched.
        used = {
            name: max(seen.get(name, 0), _allocated(instances or {}, name)) for name in inventory
        }
        report = {
            "name": self.name,
            "topology": dict(options.topology),
            "capabilities": dict(self._capabilities),
            "inventory": inventory,
            "used": {name: amount for name, amount in used.items() if amount},
        }
        return report if instances is None else report | {"instances": sorted(instances)}

    def _use(self, resource_class: str, stock: dict[str, Any], available: int) -> int:
        """Measured use beyond the reserve, which is there to cover the host's own."""
        use: int = max(0, stock["total"] - available - stock.get("reserved", 0))
        last = self._last_seen.setdefault(resource_class, use)
        if abs(use - last) > _NOTICEABLE * stock["total"]:
            self._last_seen[resource_class] = use
        return self._last_seen[resource_class]


def _total(key: str, value: object) -> int:
    text = str(value)
    if not text.isdecimal():
        raise InvalidConfig(
            f"instance_type_extra_specs: {key} must be a whole number, not {text!r}"
        )
    return int(text)


def _stock(total: int, reserved: int, ratio: float) -> dict[str, Any]:
    stock: dict[str, Any] = {"total": total}
    if reserved:
        stock["reserved"] = reserved
    if ratio != 1:
        stock["allocation_ratio"] = ratio
    return stock


def _allocated(instances: Instances, resource_class: str) -> float:
    providers = (amounts for allocations in instances.values() for amounts in allocations.values())
    return units(sum(thousandths(amounts.get(resource_class, 0)) for amounts in providers))
