"""A host and an instance as a site's plugin sees them: copies, so that it can alter neither."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.metadata import Metadata
from scheduler._model.amounts import in_units
from scheduler._model.request import Instance


class HostView:
    name: str

    def __init__(self, host: Host) -> None:
        self._host = host
        self.name = host.name

    @cached_property
    def instances(self) -> frozenset[str]:
        return frozenset(self._host.instances)

    @cached_property
    def capabilities(self) -> Mapping[str, Any]:
        return self._host.capabilities()

    @cached_property
    def free(self) -> Mapping[str, float]:
        return in_units(self._host.free_amounts())

    @cached_property
    def topology(self) -> Mapping[str, str]:
        return dict(self._host.topology)

    @cached_property
    def metadata(self) -> Metadata:
        return dict(self._host.metadata)


@dataclass(frozen=True)
class FlavorView:
    name: str | None
    vcpus: int
    memory_mb: int
    root_gb: int
    ephemeral_gb: int
    swap: int
    extra_specs: Mapping[str, str]


class InstanceView:
    uuid: str
    index: int
    query: str | None
    project_id: str | None
    image_id: str | None

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self.uuid, self.index, self.query = instance.uuid, instance.index, instance.query
        self.project_id, self.image_id = instance.project_id, instance.image_id

    @cached_property
    def properties(self) -> Mapping[str, Any]:
        return copy.deepcopy(self._instance.properties)

    @cached_property
    def hints(self) -> Mapping[str, Any]:
        return copy.deepcopy(self._instance.hints)

    @cached_property
    def image_properties(self) -> Mapping[str, Any]:
        return copy.deepcopy(self._instance.image_properties)

    @cached_property
    def flavor(self) -> FlavorView:
        return FlavorView(**self._instance.flavor.model_dump())
