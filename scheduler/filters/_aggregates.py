"""Filters on the metadata of a host's aggregates."""

from collections.abc import Iterator

from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.metadata import Metadata, tenants
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.plugins import Check, SteadyFilter
from scheduler._model.input.parsing import Text
from scheduler._model.request import Instance
from scheduler._model.specs import metadata_key, parse_requirement


class AggregateInstanceExtraSpecsFilter(SteadyFilter):
    """Every unscoped or `aggregate_instance_extra_specs:` key needs a matching metadata value."""

    def reads_extra_spec(self, key: str, table: HostTable) -> bool:
        return metadata_key(key) is not None

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        for key, spec in instance.flavor.compared_specs(table.countable).items():
            if self.reads_extra_spec(key, table):
                yield _matching(table, metadata_key(key) or "", spec)


class AggregateMultiTenancyIsolation(SteadyFilter):
    """Keeps a host for the projects in its `filter_tenant_id` keys, if it has any."""

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        project = instance.project_id

        def is_open(metadata: Metadata) -> bool:
            return not (only := tenants(metadata)) or project in only

        yield Check(
            table.where_metadata(("tenant", project), is_open),
            "kept for other projects",
            lambda host: f"is kept for {', '.join(sorted(tenants(host.metadata)))}",
        )


class AggregateTypeAffinityFilter(SteadyFilter):
    """Keeps a host for the flavors in its `instance_type`, if it has one."""

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        yield _unless_kept(table, "instance_type", instance.flavor.name, "kept for other flavors")


class AggregateImagePropertiesIsolation(SteadyFilter):
    """An image property that is also a metadata key must be among that key's values."""

    judges_image = True

    def __init__(
        self,
        aggregate_image_properties_isolation_namespace: Text = "",
        aggregate_image_properties_isolation_separator: Text = ".",
    ) -> None:
        namespace = aggregate_image_properties_isolation_namespace
        self._prefix = namespace and namespace + aggregate_image_properties_isolation_separator

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        for key, value in instance.image_properties.items():
            if value and key.startswith(self._prefix) and table.membership.sets(key):
                text = str(value).lower() if isinstance(value, bool) else str(value)
                yield _unless_kept(table, key, text, f"kept for images of another {key}")


def _matching(table: HostTable, key: str, spec: str) -> Check:
    matches = parse_requirement(spec).matches
    return Check(
        table.where_metadata(("spec", key, spec), lambda m: any(map(matches, m.get(key, ())))),
        f"without metadata {key} {spec!r}",
        lambda host: f"{_has(host, key)} (wanted {spec!r})",
        key,
    )


def _unless_kept(table: HostTable, key: str, value: str | None, cause: str) -> Check:
    passes = table.where_metadata(("lists", key, value), lambda m: key not in m or value in m[key])
    return Check(passes, cause, lambda host: f"{_has(host, key)}, not {value!r}", key)


def _has(host: Host, key: str) -> str:
    if key not in host.metadata:
        return f"has no metadata {key}"
    return f"its metadata {key} is {', '.join(sorted(host.metadata[key]))!r}"
