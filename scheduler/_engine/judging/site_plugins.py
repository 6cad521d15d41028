"""The public bases of a site's plugins. All that they have is promised to later releases."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from scheduler._engine.judging.views import HostView, InstanceView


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
