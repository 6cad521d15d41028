"""Physical network interfaces, each offering its speed in both directions."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from scheduler.agent._probe import BaseProbe
from scheduler.agent._sysfs import is_virtual_function, number, text

_CLASSES = ("NET_BW_EGR_KILOBIT_PER_SEC", "NET_BW_IGR_KILOBIT_PER_SEC")


class NicProbe(BaseProbe):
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
                nic = {"name": name, "inventory": dict.fromkeys(_CLASSES, mbit * 1000)}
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
