"""A request made ready to place, and its walk from aggregate to aggregate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from scheduler.engine.routing import Route, route
from scheduler.engine.stack import Stack
from scheduler.engine.table import HostTable
from scheduler.errors import Forbidden
from scheduler.model.flavor import counted_class
from scheduler.model.request import Instance, Request
from scheduler.service.registry import Call
from scheduler.service.replica import Replica

T = TypeVar("T")


class _PolicyChanged(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Order:
    """A request as read under one version of the policy."""

    request: Request
    instances: list[Instance]
    route: Route
    version: int

    def check_policy(self, replica: Replica) -> None:
        """Start the walk again if the policy has moved on: each decision uses one version."""
        if replica.policy.version != self.version:
            raise _PolicyChanged


def as_meant(call: Call, request: Request) -> Request:
    """The request with ids, and with the project and the aggregate that the call implies."""
    project_id = request.project_id or call.context.project_id
    if not call.context.acts_for(project_id):
        raise Forbidden("request.project_id: the caller may act only for its own project")
    aggregate = request.aggregate or (None if call.context.forwarded else call.topic)
    return request.identified().model_copy(
        update={"project_id": project_id, "aggregate": aggregate}
    )


def walk(call: Call, request: Request, visit: Callable[[Order], T]) -> T:
    while True:
        with call.core.lock:
            table = call.core.replica.table
            instances = request.resolve(table.policy.flavors, table.countable)
            order = Order(
                request, instances, route(table, instances, call.topic), table.policy.version
            )
        try:
            return visit(order)
        except _PolicyChanged:
            continue


def hint_outcomes(stack: Stack, instance: Instance) -> dict[str, str]:
    read = {name for plugin in stack.plugins for name in plugin.hint_names}
    return {name: "honored" if name in read else "ignored" for name in instance.hints}


def unread_specs(
    table: HostTable, stack: Stack, aggregate: str, instances: Sequence[Instance]
) -> list[str]:
    """A warning for each extra spec that has no effect in this aggregate."""
    accepts = table.policy.aggregate(aggregate).accepts
    keys = {key for instance in instances for key in instance.flavor.extra_specs}
    return [
        f"nothing in aggregate {aggregate!r} reads the extra spec {key!r}"
        for key in sorted(keys)
        if not counted_class(key, table.countable)
        and not (accepts and key in accepts.extra_specs)
        and not any(plugin.reads_extra_spec(key, table) for plugin in stack.plugins)
    ]
