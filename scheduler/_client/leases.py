"""The calls on leases and on private aggregates, as Python methods."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from scheduler._client.caller import Caller, Json
from scheduler._model.request import new_id, with_ids

Start = str | datetime | timedelta
Duration = float | str | timedelta


class LeaseCalls(Caller):
    def create_lease(
        self,
        request: Mapping[str, Any],
        start: Start,
        duration: Duration,
        preemptible: bool = False,
        *,
        priority: int = 0,
        id: str | None = None,
    ) -> Json:
        """Hold room for all of a request from `now`, `best-effort`, `+90m` or an ISO 8601 time."""
        return dict(
            self._call(
                "create_lease",
                request=with_ids(request),
                start=_plain(start),
                duration=_plain(duration),
                preemptible=preemptible,
                priority=priority,
                id=new_id() if id is None else id,
            )
        )

    def get_lease(self, id: str) -> Json:
        return dict(self._call("get_lease", id=id))

    def list_leases(
        self,
        *,
        state: str | None = None,
        project_id: str | None = None,
        aggregate: str | None = None,
        finished: int | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Json]:
        """Those that are live or overstayed, and this many of the last that have `finished`."""
        which = {"state": state, "project_id": project_id, "aggregate": aggregate}
        return list(self._call("list_leases", **which, finished=finished, after=after, limit=limit))

    def extend_lease(self, id: str, duration: Duration, *, token: str | None = None) -> Json:
        """Make it last this much longer. With the last extension's `token`, it is a repeat."""
        more = _plain(duration)
        return dict(self._call("extend_lease", id=id, duration=more, token=token or new_id()))

    def end_lease(self, id: str) -> Json:
        """Give up its room now. One that has not started is cancelled."""
        return dict(self._call("end_lease", id=id))

    def cancel_lease(self, id: str) -> Json:
        """Withdraw it. One that has started is ended."""
        return dict(self._call("cancel_lease", id=id))

    def list_events(
        self, after: int = 0, limit: int | None = None, *, lease_id: str | None = None
    ) -> list[Json]:
        """What befell leases after the event with this `cursor`, oldest first."""
        return list(self._call("list_events", after=after, limit=limit, lease_id=lease_id))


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
        start: Start = "now",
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
                start=_plain(start),
                duration=_plain(duration),
            )
        )

    def list_private_aggregates(self) -> list[Json]:
        return list(self._call("list_private_aggregates"))

    def resize_private_aggregate(self, name: str, count: int) -> Json:
        """Take more hosts of the same kind, or give back empty ones, until it has `count`."""
        return dict(self._call("resize_private_aggregate", name=name, count=count))

    def release_hosts(self, name: str, hosts: Sequence[str] | None = None) -> Json:
        """Give back these hosts of a private aggregate, or all of it."""
        return dict(self._call("release_hosts", name=name, hosts=hosts))

    def assign_stack(self, name: str, stack: str) -> Json:
        """Choose the stack of a private aggregate."""
        return dict(self._call("assign_stack", name=name, stack=stack))


def _plain(time: object) -> object:
    if isinstance(time, timedelta):
        return f"{time.total_seconds():+f}"
    return time.isoformat() if isinstance(time, datetime) else time
