"""Which resource classes are devices, and the PCI aliases by which Nova's flavors ask for them."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import field_validator

from scheduler._model.amounts import MAX_AMOUNT, ONE, ClassName
from scheduler._model.input.parsing import CommaList, Value, suggest
from scheduler._model.query import TraitExpression

ALIAS = "pci_passthrough:alias"
# A site may call its accelerators anything, so this lists what is not one.
_ORDINARY = re.compile(
    "[VP]CPU|MEMORY_MB|DISK_GB|IPV4_ADDRESS|MEM_ENCRYPTION_CONTEXT|SRIOV_NET_VF|(NET|NUMA)_.*"
    "|CUSTOM_(CPU_|HUGE_?PAGE).*"
)


@functools.lru_cache(maxsize=256)
def is_device(resource_class: str) -> bool:
    return not _ORDINARY.fullmatch(resource_class)


def is_accelerator(resource_class: str) -> bool:
    return any(word in resource_class for word in ("GPU", "FPGA", "MIG_"))


class PciAlias(Value):
    resource_class: ClassName
    #: Each device has these. `!TRAIT` is one that it must not have.
    traits: CommaList = ()

    @field_validator("traits")
    @classmethod
    def _are_traits(cls, traits: tuple[str, ...]) -> tuple[str, ...]:
        for trait in traits:
            if not re.fullmatch(r"!?[^\s!,:]+", trait):
                raise ValueError(f"{trait!r} is no trait's name")
            if f"!{trait}" in traits:
                raise ValueError(f"{trait} is both required and forbidden")
        return traits


PciAliases = Mapping[str, PciAlias]
NO_ALIASES: PciAliases = {}


class DeviceRequest(NamedTuple):
    resource_class: str
    #: In thousandths.
    amount: int
    traits: TraitExpression


def alias_counts(extra_specs: Mapping[str, str]) -> dict[str, int]:
    """How many devices of each alias a flavor asks for. Raises ValueError."""
    counts: dict[str, int] = {}
    for part in extra_specs[ALIAS].split(",") if ALIAS in extra_specs else ():
        found = re.fullmatch(r"\s*([^:]*[^:\s])\s*:\s*([0-9]{1,10})\s*", part)
        if not found or (count := counts.get(found[1], 0) + int(found[2])) > MAX_AMOUNT:
            raise ValueError(f"extra_specs.{ALIAS}: must be like h100:2,nic:1, not {part[:80]!r}")
        counts[found[1]] = count
    return counts


def device_requests(extra_specs: Mapping[str, str], known: PciAliases) -> tuple[DeviceRequest, ...]:
    """Raises ValueError for an alias that is not `known`."""
    requests = []
    for name, count in alias_counts(extra_specs).items():
        if not (alias := known.get(name)):
            slip = suggest(name, known) or "; add it to the fleet file's pci_aliases"
            raise ValueError(f"extra_specs.{ALIAS}: no PCI alias is named {name!r}{slip}")
        wanted = tuple(frozenset([trait]) for trait in alias.traits if trait[0] != "!")
        forbidden = frozenset(trait[1:] for trait in alias.traits if trait[0] == "!")
        requests.append(
            DeviceRequest(alias.resource_class, count * ONE, TraitExpression(wanted, forbidden))
        )
    return tuple(request for request in requests if request.amount)


def aliases_used(extra_specs: Mapping[str, str], known: PciAliases) -> dict[str, PciAlias]:
    """Whatever the spec holds. It is checked where its devices are worked out."""
    names = (part.partition(":")[0].strip() for part in extra_specs.get(ALIAS, "").split(","))
    return {name: known[name] for name in names if name in known}
