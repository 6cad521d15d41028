"""What hosts offer and what VMs take, in the scheduler's terms."""

import re
import struct
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple, Self

from scheduler._client import Json
from scheduler._integrations.opennebula.objects import Host, Unplaceable, Vm, XmlObject

#: OpenNebula counts hundredths of a CPU, and VCPU cannot be 1.5.
CPU = "CUSTOM_CPU_PERCENT"
MEMORY = "MEMORY_MB"

_DISPLAY_CONTROLLERS = "03"


class PciKind(NamedTuple):
    """Of a PCI device. oned picks among a host's like devices itself, so they are one provider."""

    vendor: str
    device: str
    class_: str

    @classmethod
    def of(cls, pci: XmlObject) -> Self:
        """A field that is missing is empty."""
        texts = (pci.text(field).lower().removeprefix("0x") for field in _FIELDS)
        return cls(*(text and text.lstrip("0").zfill(4) for text in texts))

    @property
    def provider(self) -> str:
        return "pci-" + "-".join(self)

    @property
    def resource_class(self) -> str:
        return "PGPU" if self.class_.startswith(_DISPLAY_CONTROLLERS) else "CUSTOM_PCI_DEVICE"

    @property
    def traits(self) -> list[str]:
        return [f"CUSTOM_PCI_{f}_{x.upper()}" for f, x in zip(_FIELDS, self, strict=True) if x]

    def covers(self, other: Self) -> bool:
        return all(mine in ("", theirs) for mine, theirs in zip(self, other, strict=True))


_FIELDS = ("VENDOR", "DEVICE", "CLASS")


def devices_of(host: Host) -> list[XmlObject]:
    return host.each("HOST_SHARE/PCI_DEVICES/PCI")


def report_of(host: Host) -> Json:
    totals = {
        CPU: host.number("HOST_SHARE/MAX_CPU"),
        MEMORY: host.number("HOST_SHARE/MAX_MEM") // 1024,
    }
    facts = {"hypervisor_type": host.text("VM_MAD"), "cpu_arch": host.text("TEMPLATE/ARCH")}
    return {
        "name": host.name,
        "inventory": {name: total for name, total in totals.items() if total > 0},
        "capabilities": {name: fact for name, fact in facts.items() if fact},
        "children": [
            {"name": kind.provider, "inventory": {kind.resource_class: n}, "traits": kind.traits}
            for kind, n in sorted(Counter(map(PciKind.of, devices_of(host))).items())
        ],
    }


def allocations_of(vm: Vm, host: Host) -> Json:
    held = [pci for pci in devices_of(host) if pci.number("VMID") == vm.id]
    own = {name: amount for name, amount in _size(vm).items() if amount > 0}
    return {host.name: own} | {
        f"{host.name}/{kind.provider}": {kind.resource_class: count}
        for kind, count in Counter(map(PciKind.of, held)).items()
    }


def flavor_of(vm: Vm, known: Collection[PciKind]) -> Json:
    size = _size(vm)
    specs: Json = {f"resources:{CPU}": size[CPU]}
    for number, (kind, count) in enumerate(sorted(_wanted_devices(vm).items()), 1):
        specs[f"resources{number}:{_class_for(kind, known)}"] = count
        specs |= {f"trait{number}:{trait}": "required" for trait in kind.traits}
        specs["group_policy"] = "none"
    template = vm.text("TEMPLATE/TEMPLATE_ID")
    named = {"name": f"template-{template}"} if template else {}
    return named | {"memory_mb": size[MEMORY], "extra_specs": specs}


def needs_of(vm: Vm, known: Collection[PciKind]) -> Counter[str]:
    """By resource class."""
    devices = Counter(_class_for(kind, known) for kind in _wanted_devices(vm).elements())
    return Counter(_size(vm)) + devices


def totals_of(selection: Json) -> Counter[str]:
    return sum(map(Counter, selection["allocations"].values()), Counter[str]())


def has_exact_devices(vm: Vm, selection: Json) -> bool:
    """Whether a selection has just the kinds that the VM's template spells out."""
    host, allocations = selection["host"], selection["allocations"]
    given = {path: sum(some.values()) for path, some in allocations.items() if path != host}
    wanted = {f"{host}/{kind.provider}": count for kind, count in _wanted_devices(vm).items()}
    return given == wanted


def _wanted_devices(vm: Vm) -> Counter[PciKind]:
    return Counter(map(PciKind.of, vm.each("TEMPLATE/PCI")))


def _size(vm: Vm) -> dict[str, int]:
    cpu = re.match(r"[0-9]{0,9}(\.[0-9]+)?", vm.text("TEMPLATE/CPU"))
    # oned multiplies in single precision, and then truncates.
    percent = int(_float32(_float32(float((cpu and cpu[0]) or 0)) * 100))
    return {CPU: percent, MEMORY: vm.number("TEMPLATE/MEMORY")}


def _float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _class_for(wanted: PciKind, known: Collection[PciKind]) -> str:
    if not any(wanted):
        raise Unplaceable(
            "PCI: needs VENDOR, DEVICE or CLASS; a device cannot be asked for by address"
        )
    classes = {kind.resource_class for kind in known if wanted.covers(kind)}
    if len(classes) != 1:
        given = ", ".join(f"{f}={x[:20]}" for f, x in zip(_FIELDS, wanted, strict=True) if x)
        cause = "matches GPUs and other devices: add CLASS" if classes else "matches no device"
        raise Unplaceable(f"PCI: {given} {cause}")
    return classes.pop()
