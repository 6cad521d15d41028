"""Placement's API. It is read and written, and never asked for candidates."""

from collections.abc import Mapping
from typing import NamedTuple

from scheduler._integrations.nova.api import Api, Json, Rejected
from scheduler.errors import SchedulerError

#: Amounts by resource class, for each provider's UUID or each consumer's.
Holdings = dict[str, dict[str, int]]

_BAD_REQUEST, _NOT_FOUND, _CONFLICT = 400, 404, 409


class Listed(NamedTuple):
    uuid: str
    name: str
    parent: str | None
    root: str
    #: It rises with every change, except that deleting an allocation leaves it as it was.
    generation: int


class Provider(NamedTuple):
    listed: Listed
    inventories: dict[str, Json]
    traits: frozenset[str]
    aggregates: frozenset[str]


class Held(NamedTuple):
    """What one consumer has."""

    allocations: Holdings
    generation: int | None


class NoRoom(Exception):
    """Its text names the provider."""


class ConsumerChanged(Exception):
    pass


class Contended(Exception):
    """Others were writing to the same providers, and Placement gave up."""


class Placement(Api):
    """Reading a provider that has gone raises `Rejected`."""

    service_type = "placement"
    microversion = "1.36"
    title = "Placement"

    def providers(self, in_tree: str | None = None) -> list[Listed]:
        found = self._request("GET", "/resource_providers", params={"in_tree": in_tree})
        keys = "uuid", "name", "parent_provider_uuid", "root_provider_uuid", "generation"
        return [Listed(*map(one.__getitem__, keys)) for one in found["resource_providers"]]

    def provider(self, listed: Listed) -> Provider:
        inventories = self._part(listed.uuid, "inventories")
        aggregates = frozenset(self._part(listed.uuid, "aggregates"))
        return Provider(listed, inventories, self.traits(listed.uuid), aggregates)

    def traits(self, provider: str) -> frozenset[str]:
        return frozenset(self._part(provider, "traits"))

    def usages(self, provider: str) -> dict[str, int]:
        return self._part(provider, "usages")

    def consumers(self, provider: str) -> Holdings:
        return _amounts(self._part(provider, "allocations"))

    def held_by(self, consumer: str) -> Held:
        found = self._request("GET", f"/allocations/{consumer}")
        return Held(_amounts(found["allocations"]), found.get("consumer_generation"))

    def allocate(self, wanted: Mapping[str, Held], project_id: str, user_id: str) -> None:
        """Replace what these consumers have, all or none."""
        body = {
            consumer: {
                "allocations": as_request(allocations),
                "consumer_generation": generation,
                "project_id": project_id,
                "user_id": user_id,
            }
            for consumer, (allocations, generation) in wanted.items()
        }
        try:
            self._request("POST", "/allocations", (_BAD_REQUEST, _CONFLICT), json=body)
        except Rejected as answer:
            # Both kinds of race have one code, so Nova too tells them apart by their words.
            if "consumer generation conflict" in str(answer):
                raise ConsumerChanged from None
            if "placement.concurrent_update" in str(answer):
                raise Contended from None
            if answer.status == _BAD_REQUEST and "resource provider" not in str(answer):
                raise SchedulerError(f"Placement rejects the allocations: {answer}") from None
            raise NoRoom(str(answer)) from None

    def _part(self, provider: str, part: str) -> Json:
        found: Json = self._request("GET", f"/resource_providers/{provider}/{part}", [_NOT_FOUND])
        return found[part]  # type: ignore[no-any-return]


def as_request(allocations: Holdings) -> Json:
    return {provider: {"resources": amounts} for provider, amounts in allocations.items()}


def _amounts(allocations: Json) -> Holdings:
    return {key: entry["resources"] for key, entry in allocations.items()}
