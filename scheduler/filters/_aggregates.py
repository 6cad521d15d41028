"""Filters on the metadata of a host's aggregates."""

from collections.abc import Iterator
from functools import partial

from scheduler._engine.fleet.metadata import described
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins.base import Check, SteadyFilter
from scheduler._model.request import Instance
from scheduler._model.specs import metadata_key, parse_requirement
from scheduler._model.stacks import EXTRA_SPECS


class AggregateInstanceExtraSpecsFilter(SteadyFilter):
    """Every unscoped or `aggregate_instance_extra_specs:` key needs a matching metadata value."""

    def reads_extra_spec(self, key: str, table: HostTable) -> bool:
        return metadata_key(key) is not None

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        for key, spec in instance.flavor.compared_specs(table.countable).items():
            if self.reads_extra_spec(key, table):
                yield _matching(table, metadata_key(key) or "", spec)


class ScopedMetadataFilter(AggregateInstanceExtraSpecsFilter):
    """Stands in where a stack lacks that filter. A spec with its scope can mean nothing else."""

    def reads_extra_spec(self, key: str, table: HostTable) -> bool:
        return key.startswith("aggregate_instance_extra_specs:")

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        if not instance.mirrored:
            yield from super().checks(table, instance)
        elif any(entry.name == EXTRA_SPECS for entry in table.policy.mirrored_filters):
            yield from AggregateInstanceExtraSpecsFilter().checks(table, instance)


def _matching(table: HostTable, key: str, spec: str) -> Check:
    matches = partial(parse_requirement(spec).matches, key=key)
    return Check(
        table.where_metadata(("spec", key, spec), lambda m: any(map(matches, m.get(key, ())))),
        f"without metadata {key} {spec!r}",
        lambda host: f"{described(host.metadata, key)} (wanted {spec!r})",
        key,
    )
