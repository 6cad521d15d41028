"""The machine's NUMA nodes and PCI devices, as Linux shows them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scheduler.errors import InvalidConfig

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
# What the kernel hands back when asked. Shared memory is in none of these.
_AVAILABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


@dataclass(frozen=True)
class NumaNode:
    name: str
    cpus: int
    memory_mb: int
    available_mb: int


@dataclass(frozen=True)
class PciDevice:
    driver: str
    numa_node: int | None
    #: vfio-pci enables a device only while a process, such as a VM, holds it open.
    is_enabled: bool

    @property
    def is_for_vms(self) -> bool:
        return "vfio" in self.driver


class Sysfs:
    def __init__(self, root: str) -> None:
        self.root = Path(root)
        # Only Linux has one at the usual place. Any other was asked for.
        if root != "/sys" and not self.root.is_dir():
            raise InvalidConfig(f"[agent] sysfs_root: there is no folder {root}")

    def numa_nodes(self) -> dict[int, NumaNode]:
        """Those with CPUs or memory, by number. A lone one is the host itself, and is left out."""
        system = self.root / "devices/system"
        folders = {int(path.name[4:]): path for path in system.glob("node/node[0-9]*")}
        if len(folders) < 2:
            return {}
        online = numbers((system / "cpu/online").read_text())
        nodes = {}
        for index, folder in sorted(folders.items()):
            cpus = numbers((folder / "cpulist").read_text()) & online
            lines = (line.split() for line in (folder / "meminfo").read_text().splitlines())
            kb = {words[2].rstrip(":"): int(words[3]) for words in lines if words}
            total, available = kb["MemTotal"], sum(kb.get(key, 0) for key in _AVAILABLE)
            if cpus or total:
                nodes[index] = NumaNode(f"numa{index}", len(cpus), total >> 10, available >> 10)
        return nodes if len(nodes) > 1 else {}

    def under_nodes(self, devices: Iterable[tuple[int | None, dict[str, Any]]]) -> list[Any]:
        """As the `children` of a fragment: each device below its NUMA node, or else the host."""
        nodes = self.numa_nodes()
        return [
            {"name": nodes[index].name, "children": [device]} if index in nodes else device
            for index, device in devices
        ]

    def may_be_gpu(self, address: str) -> bool:
        """Of any make. One that has left the bus cannot say."""
        kind = text(self.root / "bus/pci/devices" / address / "class")
        return not kind or kind.startswith(_DISPLAY_CLASS)

    def nvidia_cards(self) -> dict[str, PciDevice]:
        """By PCI address."""
        return {
            folder.name: PciDevice(
                (folder / "driver").resolve().name if (folder / "driver").exists() else "",
                number(folder / "numa_node"),
                number(folder / "enable") != 0,
            )
            for folder in self.root.glob("bus/pci/devices/*")
            if text(folder / "vendor") == _NVIDIA
            and text(folder / "class").startswith(_DISPLAY_CLASS)
            and not is_virtual_function(folder)
        }


def is_virtual_function(device: Path) -> bool:
    return (device / "physfn").exists()


def text(attribute: Path) -> str:
    """Empty if it has no value: a driver answers such a read with an error."""
    try:
        return attribute.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(attribute: Path) -> int | None:
    """None if it has no value, which some give as -1."""
    value = text(attribute)
    return int(value) if value.isdecimal() else None


def numbers(ranges: str) -> set[int]:
    """The members of a list such as `0-3,8`."""
    ends = (part.split("-") for part in ranges.strip().split(",") if part)
    return {n for pair in ends for n in range(int(pair[0]), int(pair[-1]) + 1)}
