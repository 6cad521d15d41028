"""The calls that place instances and explain it, as Python methods."""

from collections.abc import Mapping
from typing import Any

from scheduler._client.caller import Caller, Json, Time, plain_time
from scheduler._model.request import with_ids


class PlacingCalls(Caller):
    def select_destinations(self, request: Mapping[str, Any]) -> Json:
        """Choose and claim a host for every instance of the request, or for none."""
        return dict(self._call("select_destinations", request=with_ids(request)))

    def confirm(self, instance_uuid: str, claim_id: str | None = None) -> Json:
        """Make a claim permanent. Call it before starting the instance."""
        return dict(self._call("confirm", instance_uuid=instance_uuid, claim_id=claim_id))

    def release(self, instance_uuid: str, claim_id: str | None = None) -> Json:
        """End a claim, if it has not ended. Call it after the instance has stopped."""
        return dict(self._call("release", instance_uuid=instance_uuid, claim_id=claim_id))

    def claim_alternate(self, instance_uuid: str, host: str, claim_id: str | None = None) -> Json:
        """Swap a claim for a new, pending one on `host`; or raise, and leave it as it was."""
        return dict(
            self._call("claim_alternate", instance_uuid=instance_uuid, host=host, claim_id=claim_id)
        )

    def begin_move(self, instance_uuid: str, request: Mapping[str, Any] | None = None) -> Json:
        """Claim a destination for a resize or a migration. The source stays claimed too."""
        return dict(self._call("begin_move", instance_uuid=instance_uuid, request=request))

    def confirm_move(self, instance_uuid: str, claim_id: str | None = None) -> Json:
        """Give up a move's source. `claim_id` is the destination's."""
        return dict(self._call("confirm_move", instance_uuid=instance_uuid, claim_id=claim_id))

    def revert_move(self, instance_uuid: str, claim_id: str | None = None) -> Json:
        """Give up a move's destination. `claim_id` is the destination's."""
        return dict(self._call("revert_move", instance_uuid=instance_uuid, claim_id=claim_id))

    def list_claims(
        self,
        host: str | None = None,
        *,
        instance_uuid: str | None = None,
        project_id: str | None = None,
        orphans: bool = False,
        faulty: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Json]:
        """The claims that hold capacity."""
        whose = {"host": host, "instance_uuid": instance_uuid, "project_id": project_id}
        which = {"orphans": orphans, "faulty": faulty}
        return list(self._call("list_claims", **whose, **which, after=after, limit=limit))

    def explain(self, request: Mapping[str, Any], limit: int | None = None) -> Json:
        """The hosts that a request could get, best first, and why not the others."""
        return dict(self._call("explain", request=request, limit=limit))

    def candidates(self, query: str, limit: int | None = None) -> list[Json]:
        """The distinct allocations that would serve a query, over the whole fleet."""
        return list(self._call("candidates", query=query, limit=limit))

    def why(self, id: str) -> Json:
        """The last decision for an instance, or the one with a refusal's request id."""
        return dict(self._call("why", id=id))

    def list_decisions(
        self,
        *,
        project_id: str | None = None,
        refused: bool = False,
        since: Time | None = None,
        until: Time | None = None,
        after: int | None = None,
        limit: int | None = None,
    ) -> list[Json]:
        """The last decisions, newest first. A time is ISO 8601, or how long ago, as in `1d`."""
        when = {"since": plain_time(since), "until": plain_time(until)}
        which = {"project_id": project_id, "refused": refused}
        return list(self._call("list_decisions", **which, **when, after=after, limit=limit))

    def describe_hints(
        self, aggregate: str | None = None, request: Mapping[str, Any] | None = None
    ) -> list[Json]:
        """The hints honoured in an aggregate, on a request's route, or anywhere."""
        return list(self._call("describe_hints", aggregate=aggregate, request=request))
