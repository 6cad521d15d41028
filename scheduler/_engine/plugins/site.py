"""The public bases of a site's plugins, and the copies of a host and an instance that they see.

All that these have is promised to later releases.
"""

import abc
import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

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


class SitePlugin:
    #: Glob patterns for the extra specs that it reads. The reply warns of any other.
    extra_spec_keys: ClassVar[tuple[str, ...]] = ()

    def describe_hints(self) -> Iterable[Mapping[str, Any]]:
        """The hints that it acts on, each with a `name`, a `description` and a JSON `schema`."""
        return []

    def honors(self, hint: str, host: HostView, instance: InstanceView) -> bool:
        """Whether placing on `host` meets one of its hints. For a soft hint it must be defined."""
        return True


class HostFilter(SitePlugin, abc.ABC):
    """Judges one host at a time. It is asked about the best hosts only, as far down as needed."""

    @abc.abstractmethod
    def host_passes(self, host: HostView, instance: InstanceView) -> bool: ...


class HostWeigher(SitePlugin, abc.ABC):
    """Weighs one host at a time. The lowest number counts as 0 and the highest as 1."""

    @abc.abstractmethod
    def weigh(self, host: HostView, instance: InstanceView) -> float: ...


class Driver(SitePlugin, abc.ABC):
    """Puts the hosts that passed the filters in an order of its own."""

    @abc.abstractmethod
    def order(self, hosts: list[HostView], instance: InstanceView) -> Iterable[HostView]:
        """`hosts` come best score first. Any that are left out are turned down."""
