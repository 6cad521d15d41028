"""Nova's filters that keep hosts for some instances. No stack can leave them out.

Most of what they do follows from an aggregate's metadata. The rest is in their options, which count
for the whole fleet wherever they are written.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from scheduler._model.input.parsing import CommaList, Text, Value, parse
from scheduler._model.stacks import PluginEntry, short_name
from scheduler.errors import InvalidPolicy

#: The metadata that keeps hosts for projects, and for flavors.
TENANTS_KEY, FLAVORS_KEY = "filter_tenant_id", "instance_type"

PROJECTS = "AggregateMultiTenancyIsolation"
FLAVORS = "AggregateTypeAffinityFilter"
IMAGE_PROPERTIES = "AggregateImagePropertiesIsolation"
IMAGES = "IsolatedHostsFilter"
#: It keeps flavors on hosts, and not hosts for flavors. A gateway may demand it of every stack.
EXTRA_SPECS = "AggregateInstanceExtraSpecsFilter"


class _ImageNamespace(Value):
    aggregate_image_properties_isolation_namespace: Text = ""
    aggregate_image_properties_isolation_separator: Text = "."

    @property
    def prefix(self) -> str:
        namespace = self.aggregate_image_properties_isolation_namespace
        return namespace and namespace + self.aggregate_image_properties_isolation_separator


class IsolatedHosts(Value):
    isolated_hosts: CommaList = ()
    isolated_images: CommaList = ()
    restrict_isolated_hosts_to_isolated_images: bool = True


#: The options of each filter that isolates.
ISOLATING: dict[str, type[Value]] = {
    PROJECTS: Value,
    FLAVORS: Value,
    IMAGE_PROPERTIES: _ImageNamespace,
    IMAGES: IsolatedHosts,
}


def options_of(name: str, options: Mapping[str, Any]) -> Value:
    return parse(ISOLATING.get(short_name(name), Value), dict(options), InvalidPolicy)


@dataclass(frozen=True, slots=True)
class Isolation:
    """What the options of some filters come to."""

    #: Metadata keeps hosts for images only by the keys that start with one of these.
    image_prefixes: tuple[str, ...]
    isolated_hosts: tuple[IsolatedHosts, ...]

    @classmethod
    def of(cls, filters: Iterable[PluginEntry]) -> Self:
        listed = (entry for entry in filters if short_name(entry.name) in ISOLATING)
        options = dict.fromkeys(options_of(entry.name, entry.options) for entry in listed)
        return cls(
            tuple(one.prefix for one in options if isinstance(one, _ImageNamespace)) or ("",),
            tuple(one for one in options if isinstance(one, IsolatedHosts)),
        )
