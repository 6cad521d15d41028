"""NVIDIA cards and their MIG slices, each a provider."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from scheduler.agent.probe import Node, Probe, ProbeError, Warnings
from scheduler.agent.probes.cards import FILE, Card, Known, Reading, provider_name, updated
from scheduler.agent.sysfs import PciDevice, text
from scheduler.errors import InvalidConfig
from scheduler.model.amounts import PGPU

_UNKNOWN_PROCESS = ""


class GpuProbe(Probe):
    device_class = PGPU

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        #: The cards with lasting faults that are not on disk yet.
        self._unsaved: dict[str, Card] = {}
        self._has_written = False
        self._warnings = Warnings()

    def take_over(self, predecessor: Self) -> None:
        super().take_over(predecessor)
        self._unsaved = predecessor._unsaved

    def look(self) -> Mapping[str, Any]:
        self._warnings.begin_round()
        sysfs = self.node.sysfs
        before = sysfs.nvidia_cards()
        readings = self._read(before)
        bus = sysfs.nvidia_cards()
        seen = {uuid: reading.card for uuid, reading in readings.items()}
        cards, trouble = self._record(seen, before, bus)
        placed = {card.address: (uuid, card) for uuid, card in cards.items() if card.address}
        if not placed:
            return {}
        providers = []
        for address, (uuid, card) in sorted(placed.items()):
            provider = self._provider(uuid, card, readings.get(uuid), bus.get(address))
            provider["fault"] = provider["fault"] or trouble
            providers.append((card.numa_node, provider))
        return {
            "children": sysfs.under_nodes(providers),
            "capabilities": _capabilities(dict(placed.values())),
        }

    def _read(self, bus: Mapping[str, PciDevice]) -> dict[str, Reading]:
        """Raises if NVML fails where it has worked before."""
        try:
            from scheduler.agent.probes.nvml import read_cards

            return read_cards()
        except ImportError:
            problem = ProbeError("nvidia-ml-py is missing: install aggregate-scheduler[nvidia]")
        except ProbeError as failure:
            problem = failure
        # With every card handed to a VM, the driver has nothing to load for.
        with_vms = {address for address, device in bus.items() if device.is_for_vms}
        known = self.node.state.read(FILE, Known).cards.values()
        if any(card.address and card.address not in with_vms for card in known):
            raise problem
        if unread := bus.keys() - with_vms:
            self._warnings.warn(
                f"Cannot read the NVIDIA cards at {', '.join(sorted(unread))}: {problem}"
            )
        return {}

    def _record(
        self, seen: dict[str, Card], before: dict[str, PciDevice], after: dict[str, PciDevice]
    ) -> tuple[dict[str, Card], str]:
        """All known cards, and what keeps them from being written down, if anything does."""
        state = self.node.state
        with state.locked():
            known = state.read(FILE, Known).cards
            cards = updated(known | self._unsaved, seen, before, after)
            for uuid, card in cards.items():
                if card.fault and card.address:
                    self._warnings.warn(
                        f"{provider_name(card.address)} ({uuid}) has failed: {card.fault}"
                    )
            try:
                # Written once in any case: a card must not serve where its fault cannot be kept.
                if cards != known or (cards and not self._has_written):
                    state.write(FILE, Known(cards=cards))
            except InvalidConfig as problem:
                self._has_written = False
                self._unsaved |= {uuid: card for uuid, card in cards.items() if card.fault}
                self._warnings.warn(
                    f"No GPU is offered, since a restart would forget its faults: {problem}"
                )
                return cards, str(problem)
        self._has_written = True
        self._unsaved.clear()
        return cards, ""

    def _provider(
        self, uuid: str, card: Card, reading: Reading | None, device: PciDevice | None
    ) -> dict[str, Any]:
        name = provider_name(card.address or "")
        is_for_vms = bool(device and device.is_for_vms)
        if reading:
            trouble = reading.trouble
        else:
            trouble = "" if is_for_vms else "is neither shown by NVML nor bound to vfio-pci"

        def cgroups(uuid: str) -> list[str]:
            if reading is None:
                return []
            if (pids := reading.pids.get(uuid, [])) is None:
                self._warnings.warn(f"{name} will not list its processes, so it counts as used")
                return [_UNKNOWN_PROCESS]
            return [self._cgroup(pid) for pid in pids]

        provider = {"name": name, "traits": _traits(card), "fault": card.fault or trouble}
        # A VM gets a card whole, whatever slices or shares the host made of it.
        if card.slices is None or is_for_vms:
            step = 0.001 if self.node.options.gpu_shares and not is_for_vms else 1
            stock = {PGPU: {"total": 1, "step_size": step}}
            # Only one VM can hold it open, so that is no stranger beside the card's holder.
            used = {PGPU: 1} if device and is_for_vms and device.is_enabled else {}
            return provider | {"inventory": stock, "used": used, "cgroups": cgroups(uuid)}
        slices = [
            {
                "name": part.name,
                "inventory": {_custom(f"MIG {part.profile}"): 1},
                "cgroups": cgroups(part.uuid),
            }
            for part in card.slices
        ]
        return provider | {"children": slices}

    def _cgroup(self, pid: int) -> str:
        """Under cgroup v1 a process has several, which are joined."""
        lines = text(Path(self.node.options.proc_root, str(pid), "cgroup")).splitlines()
        return "".join(line.split(":", 2)[-1] for line in lines)


def _capabilities(cards: Mapping[str, Card]) -> dict[str, Any]:
    """They must hold for whichever card a flavor is given."""
    uuids = {}
    for uuid, card in cards.items():
        if card.address and uuid != card.address:
            uuids[provider_name(card.address)] = uuid
        uuids |= {part.name: part.uuid for part in card.slices or ()}
    models = {card.model for card in cards.values()}
    return {
        "gpu_model": (models.pop() or None) if len(models) == 1 else "mixed",
        "gpu_memory_mb": min(card.memory_mb for card in cards.values()) or None,
        "gpu_uuids": uuids,
    }


def _traits(card: Card) -> list[str]:
    traits = [f"GPU {card.model}"] if card.model else []
    traits += [f"GPU MEMORY {math.ceil(card.memory_mb / 1024)}GB"] if card.memory_mb else []
    return [_custom(trait) for trait in traits]


def _custom(words: str) -> str:
    return "_".join(["CUSTOM", *re.findall("[A-Z0-9]+", words.upper())])
