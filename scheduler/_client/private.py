"""The calls on private aggregates, as Python methods."""

from collections.abc import Mapping, Sequence
from typing import Any

from scheduler._client.caller import Caller, Duration, Json, Time, plain_time


class PrivateCalls(Caller):
    def allocate_hosts(
        self,
        name: str,
        project_id: str,
        count: int,
        aggregate: str | None = None,
        *,
        capabilities: Mapping[str, Any] | None = None,
        traits: Sequence[str] = (),
        topology: Mapping[str, str] | None = None,
        stack: str | None = None,
        start: Time = "now",
        duration: Duration | None = None,
    ) -> Json:
        """Make whole, empty hosts of `aggregate` the project's private aggregate `name`."""
        return dict(
            self._call(
                "allocate_hosts",
                name=name,
                project_id=project_id,
                count=count,
                aggregate=aggregate,
                capabilities=capabilities,
                traits=traits,
                topology=topology,
                stack=stack,
                start=plain_time(start),
                duration=plain_time(duration),
            )
        )

    def list_private_aggregates(self) -> list[Json]:
        return list(self._call("list_private_aggregates"))

    def get_private_aggregate(self, name: str) -> Json:
        return dict(self._call("get_private_aggregate", name=name))

    def resize_private_aggregate(self, name: str, count: int) -> Json:
        """Take more hosts of the same kind, or give back empty ones, until it has `count`."""
        return dict(self._call("resize_private_aggregate", name=name, count=count))

    def release_hosts(self, name: str, hosts: Sequence[str] | None = None) -> Json:
        """Give back these hosts of a private aggregate, or all of it."""
        return dict(self._call("release_hosts", name=name, hosts=hosts))

    def update_private_aggregate(self, name: str, stack: str) -> Json:
        """Choose the stack of a private aggregate."""
        return dict(self._call("update_private_aggregate", name=name, stack=stack))
