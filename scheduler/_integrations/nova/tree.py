"""A tree of Placement's providers, and the same as a report."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from scheduler._integrations.nova.api import Json
from scheduler._integrations.nova.placement import Listed, Provider
from scheduler._model.report import MAX_RATIO

DISABLED = "COMPUTE_STATUS_DISABLED"
_SHARING = "MISC_SHARES_VIA_AGGREGATE"


class Tree:
    def __init__(self, providers: Iterable[Provider]) -> None:
        by_name = sorted(providers, key=lambda provider: provider.listed.name)
        self.providers = {provider.listed.uuid: provider for provider in by_name}
        self.root = self.providers[by_name[0].listed.root]
        self.uuid, self.name = self.root.listed.uuid, _step(self.root)
        self.is_pool = _SHARING in self.root.traits
        self.listing: frozenset[Listed] = frozenset(provider.listed for provider in by_name)
        #: A pool is shared with a tree if any provider of that is in its aggregate.
        self.aggregates = frozenset[str]().union(*(provider.aggregates for provider in by_name))

    def path(self, uuid: str) -> str:
        provider = self.providers[uuid]
        parent = provider.listed.parent
        return f"{self.path(parent)}/{_step(provider)}" if parent else self.name

    @cached_property
    def uuids(self) -> dict[str, str]:
        """By path."""
        return {self.path(uuid): uuid for uuid in self.providers}

    def report(self, used: Mapping[str, Mapping[str, int]] = {}) -> Json:
        """`used` is by provider."""
        entries: dict[str, Json] = {
            uuid: {
                "name": _step(provider),
                "inventory": {name: _inventory(one) for name, one in provider.inventories.items()},
                "used": used.get(uuid, {}),
                "traits": sorted(provider.traits),
                "children": [],
            }
            for uuid, provider in self.providers.items()
        }
        for uuid, provider in self.providers.items():
            if provider.listed.parent:
                entries[provider.listed.parent]["children"].append(entries[uuid])
        return entries[self.uuid]


def _step(provider: Provider) -> str:
    return provider.listed.name.replace("%", "%25").replace("/", "%2F")


def _inventory(given: Json) -> Json:
    total, ratio = given["total"], min(given["allocation_ratio"], MAX_RATIO)
    if ratio <= 0 or given["min_unit"] > given["max_unit"]:
        return {"total": total, "reserved": total}
    inventory = {
        "total": total,
        "reserved": min(given["reserved"], total),
        "allocation_ratio": ratio,
    }
    # A rule that can refuse nothing is left out, since hosts without rules are quicker to fit.
    inventory |= {rule: given[rule] for rule in ("min_unit", "step_size") if given[rule] > 1}
    if given["max_unit"] < total * ratio:
        inventory["max_unit"] = given["max_unit"]
    return inventory
