"""Places an instance with, or away from, the instances that a hint names."""

from collections.abc import Iterator

from scheduler.engine.plugins import Check, ColumnFilter
from scheduler.engine.table import HostTable
from scheduler.errors import InvalidRequest
from scheduler.model.request import Instance


class SameHostFilter(ColumnFilter):
    """Passes the hosts of any instance in the `same_host` hint."""

    hint_names = ("same_host",)

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        if others := _instances_in(instance, "same_host"):
            cause = "with no instance of the same_host hint (SameHostFilter)"
            yield Check(table.running(others), lambda _: cause, lambda _: "has none of same_host")


class DifferentHostFilter(ColumnFilter):
    """Passes the hosts with no instance of the `different_host` hint."""

    hint_names = ("different_host",)

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        if others := _instances_in(instance, "different_host"):
            yield Check(
                ~table.running(others),
                lambda _: "with an instance of the different_host hint (DifferentHostFilter)",
                lambda host: (
                    f"has {', '.join(sorted(others & host.instances.keys()))}, of different_host"
                ),
            )


def _instances_in(instance: Instance, hint: str) -> set[str]:
    value = instance.hints.get(hint)
    if value in (None, ""):
        return set()
    ids = value if isinstance(value, list) else [value]
    if not all(type(one) in (str, int) for one in ids):
        raise InvalidRequest(f"request.hints.{hint}: must be an instance id or a list of them")
    return set(map(str, ids))
