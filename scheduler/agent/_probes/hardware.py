"""The probes for CPUs, memory, disk and network interfaces.

What they find is on the NUMA nodes where there are several, and otherwise on the host.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import psutil

from scheduler._model.amounts import CPU_UNITS, DISK_GB, MEMORY_MB, VCPU
from scheduler._model.input.parsing import parse
from scheduler._model.report import Inventory
from scheduler.agent._probe_api import BaseProbe, Node
from scheduler.agent._sysfs import is_virtual_function, number, text
from scheduler.agent._usage import apportion
from scheduler.errors import InvalidConfig

_HOST = ""
_MB, _GB = 2**20, 2**30
# Use flickers all the time. Only a move of this much of the total counts as a change.
_NOTICEABLE = 0.02
# Where drivers give the base frequency, and how many of its unit make a MHz.
_BASE_FREQUENCIES = {"cpufreq/base_frequency": 1000, "acpi_cppc/nominal_freq": 1}

_BANDWIDTH_CLASSES = ("NET_BW_EGR_KILOBIT_PER_SEC", "NET_BW_IGR_KILOBIT_PER_SEC")


class CpuProbe(BaseProbe):
    is_cheap = True
    _speed: int | None = None

    def look(self) -> Mapping[str, Any]:
        options = self.node.options
        totals = {node.name: node.cpus for node in self.node.sysfs.numa_nodes().values()}
        totals = totals or {_HOST: psutil.cpu_count() or 1}
        reserved, ratio = options.reserved_cpus, options.cpu_allocation_ratio
        inventories = _inventories(VCPU, totals, reserved, ratio)
        if self._speed is None:
            given = options.cpu_units_per_cpu
            self._speed = self._base_mhz() if given is None else given
        providers: dict[str, Any] = {name: {"inventory": {}} for name in totals}
        for name, inventory in inventories.items():
            providers[name]["inventory"][VCPU] = inventory
            if self._speed:
                units = (inventory.total - inventory.reserved) * self._speed
                providers[name]["inventory"][CPU_UNITS] = units
        speed = {"cpu_units_per_cpu": self._speed} if self._speed else {}
        return _fragment(providers) | {"capabilities": speed}

    def _base_mhz(self) -> int:
        """The slowest CPU's, since a guarantee must hold on any of them. 0 if it is not known."""
        for attribute, per_mhz in _BASE_FREQUENCIES.items():
            files = self.node.sysfs.root.glob(f"devices/system/cpu/cpu[0-9]*/{attribute}")
            if speeds := list(filter(None, map(number, files))):
                return min(speeds) // per_mhz
        return 0


class _MeasuringProbe(BaseProbe):
    is_cheap = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._last_seen: dict[str, int] = {}

    def _measured(
        self, resource_class: str, sizes: Mapping[str, tuple[int, int]], reserved: int, ratio: float
    ) -> dict[str, Any]:
        """The fragment for providers that each have a total, and so much of it available."""
        totals = {name: total for name, (total, _) in sizes.items()}
        inventories = _inventories(resource_class, totals, reserved, ratio)
        # The reserve is there to cover the host's own use, on whichever node that lies.
        over = [one.total - sizes[name][1] - one.reserved for name, one in inventories.items()]
        uses = apportion(max(0, sum(over)), [max(0, amount) for amount in over])
        providers = {}
        for (name, inventory), use in zip(inventories.items(), uses, strict=True):
            if abs(use - self._last_seen.setdefault(name, use)) > _NOTICEABLE * inventory.total:
                self._last_seen[name] = use
            providers[name] = {
                "inventory": {resource_class: inventory},
                "used": {resource_class: self._last_seen[name]},
            }
        return _fragment(providers)


class MemoryProbe(_MeasuringProbe):
    def look(self) -> Mapping[str, Any]:
        options, nodes = self.node.options, self.node.sysfs.numa_nodes()
        sizes = {node.name: (node.memory_mb, node.available_mb) for node in nodes.values()}
        if not sizes:
            memory = psutil.virtual_memory()
            sizes = {_HOST: (memory.total // _MB, memory.available // _MB)}
        reserved, ratio = options.reserved_memory_mb, options.ram_allocation_ratio
        return self._measured(MEMORY_MB, sizes, reserved, ratio)


class DiskProbe(_MeasuringProbe):
    def look(self) -> Mapping[str, Any]:
        options = self.node.options
        try:
            disk = psutil.disk_usage(options.disk_path)
        except OSError as problem:
            raise InvalidConfig(f"[agent] disk_path: {problem}") from None
        sizes = {_HOST: (disk.total // _GB, disk.free // _GB)}
        reserved, ratio = options.reserved_disk_gb, options.disk_allocation_ratio
        return self._measured(DISK_GB, sizes, reserved, ratio)


def _inventories(
    resource_class: str, totals: Mapping[str, int], reserved: int, ratio: float
) -> dict[str, Inventory]:
    """An inventory for each provider that has any, with its part of the reserve."""
    whole = parse(
        Inventory,
        {"total": sum(totals.values()), "reserved": reserved, "allocation_ratio": ratio},
        lambda cause: InvalidConfig(f"the [agent] options make a bad {resource_class}: {cause}"),
    )
    reserves = apportion(reserved, list(totals.values()))
    return {
        name: whole.model_copy(update={"total": total, "reserved": reserve})
        for (name, total), reserve in zip(totals.items(), reserves, strict=True)
        if total or name == _HOST
    }


def _fragment(providers: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    if _HOST in providers:
        return providers[_HOST]
    nodes = [{"name": name, "traits": ["HW_NUMA_ROOT"]} | node for name, node in providers.items()]
    return {"children": nodes}


class NicProbe(BaseProbe):
    """Each physical interface offers its speed in both directions."""

    is_cheap = True

    def look(self) -> Mapping[str, Any]:
        sysfs, patterns = self.node.sysfs, self.node.options.nics
        before = {steps[-1]: part.inventory for steps, part in self.last.walk() if steps}
        nics: list[tuple[int | None, dict[str, Any]]] = []
        for folder in sorted(sysfs.root.glob("class/net/*")):
            if not (any(fnmatchcase(folder.name, p) for p in patterns) and _is_physical(folder)):
                continue
            name, mbit = f"nic-{folder.name}", number(folder / "speed")
            # Some drivers never say "up".
            is_up = text(folder / "operstate") in ("up", "unknown")
            fault = "the link's speed is unknown" if is_up else "the link is down"
            if is_up and mbit:
                nic = {"name": name, "inventory": dict.fromkeys(_BANDWIDTH_CLASSES, mbit * 1000)}
            elif name in before:
                nic = {"name": name, "inventory": before[name], "fault": fault}
            else:
                continue
            nics.append((number(folder / "device/numa_node"), nic))
        return {"children": sysfs.under_nodes(nics)}


def _is_physical(interface: Path) -> bool:
    """A virtual function, or its representor, would offer its port's bandwidth a second time."""
    device = interface / "device"
    is_representor = re.search(r"[vs]f\d+$", text(interface / "phys_port_name"))
    return device.exists() and not is_virtual_function(device) and not is_representor
