"""The calls on leases, as Python methods."""

from collections.abc import Mapping
from typing import Any

from scheduler._client.caller import Caller, Duration, Json, Time, plain_time
from scheduler._model.request import new_id, with_ids


class LeaseCalls(Caller):
    def create_lease(
        self,
        request: Mapping[str, Any],
        start: Time,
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
                start=plain_time(start),
                duration=plain_time(duration),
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
        more = plain_time(duration)
        return dict(self._call("extend_lease", id=id, duration=more, token=token or new_id()))

    def end_lease(self, id: str) -> Json:
        """Give up its room now. One that has not started is cancelled."""
        return dict(self._call("end_lease", id=id))

    def cancel_lease(self, id: str) -> Json:
        """Withdraw it. One that is active is a `Conflict`: end that."""
        return dict(self._call("cancel_lease", id=id))

    def list_lease_events(
        self, *, lease_id: str | None = None, after: int | None = None, limit: int | None = None
    ) -> list[Json]:
        """What befell leases after the event with this `cursor`, oldest first."""
        return list(self._call("list_lease_events", after=after, limit=limit, lease_id=lease_id))
