"""The calls, as Python methods."""

import abc
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from scheduler._model.request import new_id, with_ids

Json = dict[str, Any]
Duration = float | str | timedelta
Time = str | datetime | timedelta


class Calls(abc.ABC):
    @abc.abstractmethod
    def _call(self, method: str, /, **arguments: Any) -> Any: ...

    def select_destinations(self, request: Mapping[str, Any]) -> Json:
        """Choose and claim a host for every instance of the request, or for none."""
        return dict(self._call("select_destinations", request=with_ids(request)))

    def select_many(self, requests: Sequence[Mapping[str, Any]]) -> list[Json]:
        """Decide independent requests in order. One that fails has an `error` for its answer."""
        listed = list(map(with_ids, requests)) if isinstance(requests, list | tuple) else requests
        return list(self._call("select_many", requests=listed))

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

    def get_host(self, name: str) -> Json:
        return dict(self._call("get_host", name=name))

    def list_hosts(
        self,
        *,
        state: str | None = None,
        capabilities: Mapping[str, Any] | None = None,
        traits: Sequence[str] = (),
        aggregate: str | None = None,
        topology: Mapping[str, str] | None = None,
        free: Mapping[str, float] | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Json]:
        """The hosts that meet all of the conditions given."""
        return list(
            self._call(
                "list_hosts",
                state=state,
                capabilities=capabilities,
                traits=traits,
                aggregate=aggregate,
                topology=topology,
                free=free,
                after=after,
                limit=limit,
            )
        )

    def summarize_fleet(self) -> Json:
        """Hosts by state, and capacity, use and queues: in all, and for each aggregate."""
        return dict(self._call("summarize_fleet"))

    def map_fleet(self) -> list[Json]:
        """Each rack, with the state and the use of its hosts."""
        return list(self._call("map_fleet"))

    def list_topology(self) -> list[Json]:
        """The hierarchy of zones, rooms and racks, without host names."""
        return list(self._call("list_topology"))

    def update_capabilities(self, report: Mapping[str, Any]) -> None:
        """Broadcast a host's report."""
        self._call("update_capabilities", report=report)

    def disable_host(self, name: str, reason: str) -> Json:
        """It takes nothing new, and keeps its claims."""
        return dict(self._call("disable_host", name=name, reason=reason))

    def enable_host(self, name: str) -> Json:
        return dict(self._call("enable_host", name=name))

    def drain_host(self, name: str, reason: str | None = None) -> Json:
        """Disable it, and say where each of its instances would fit. None is moved."""
        return dict(self._call("drain_host", name=name, reason=reason))

    def delete_host(self, name: str, release_claims: bool = False) -> Json:
        """Forget it. One with claims is refused, unless they are to be released."""
        return dict(self._call("delete_host", name=name, release_claims=release_claims))

    def apply(
        self, fleet: Mapping[str, Any], prune: bool = False, *, if_version: int | None = None
    ) -> Json:
        """Create or replace the entries of a fleet file, all or nothing."""
        return dict(self._call("apply", fleet=fleet, prune=prune, if_version=if_version))

    def preview(
        self, fleet: Mapping[str, Any], prune: bool = False, *, limit: int | None = None
    ) -> Json:
        """What `apply` would change, and what recent requests would get then."""
        return dict(self._call("preview", fleet=fleet, prune=prune, limit=limit))

    def export(self) -> Json:
        """The policy and the declared hosts, as a fleet file."""
        return dict(self._call("export"))

    def list_policy_versions(self, *, limit: int | None = None) -> list[Json]:
        """Who made each version and when, newest first."""
        return list(self._call("list_policy_versions", limit=limit))

    def diff_policy(self, old: int | None = None, new: int | None = None) -> list[Json]:
        """By default `new` is the current version, and `old` the one before `new`."""
        return list(self._call("diff_policy", old=old, new=new))

    def rollback_policy(self, version: int, *, if_version: int | None = None) -> Json:
        """Make a new version with an old one's stacks, aggregates and flavors."""
        return dict(self._call("rollback_policy", version=version, if_version=if_version))

    def status(self) -> Json:
        """Which workers serve which aggregates, and which aggregates have none."""
        return dict(self._call("status"))

    def get_counters(self) -> Json:
        """What each worker has counted since it started."""
        return dict(self._call("get_counters"))

    def create_aggregate(self, name: str, aggregate: Mapping[str, Any] | None = None) -> Json:
        return dict(self._call("create_aggregate", name=name, aggregate=aggregate))

    def list_aggregates(self) -> list[Json]:
        return list(self._call("list_aggregates"))

    def get_aggregate(self, name: str) -> Json:
        return dict(self._call("get_aggregate", name=name))

    def update_aggregate(self, name: str, changes: Mapping[str, Any]) -> Json:
        """Set the keys given, such as `stack`. None removes one, and `metadata` merges by key."""
        return dict(self._call("update_aggregate", name=name, changes=changes))

    def add_aggregate_hosts(self, name: str, hosts: Sequence[str]) -> Json:
        return dict(self._call("add_aggregate_hosts", name=name, hosts=hosts))

    def remove_aggregate_hosts(self, name: str, hosts: Sequence[str]) -> Json:
        return dict(self._call("remove_aggregate_hosts", name=name, hosts=hosts))

    def delete_aggregate(self, name: str) -> Json:
        return dict(self._call("delete_aggregate", name=name))

    def create_stack(self, name: str, stack: Mapping[str, Any] | None = None) -> Json:
        return dict(self._call("create_stack", name=name, stack=stack))

    def list_stacks(self) -> list[Json]:
        return list(self._call("list_stacks"))

    def get_stack(self, name: str) -> Json:
        return dict(self._call("get_stack", name=name))

    def delete_stack(self, name: str) -> Json:
        return dict(self._call("delete_stack", name=name))

    def create_flavor(self, name: str, flavor: Mapping[str, Any] | None = None) -> Json:
        return dict(self._call("create_flavor", name=name, flavor=flavor))

    def list_flavors(self) -> list[Json]:
        return list(self._call("list_flavors"))

    def get_flavor(self, name: str) -> Json:
        return dict(self._call("get_flavor", name=name))

    def delete_flavor(self, name: str) -> Json:
        return dict(self._call("delete_flavor", name=name))

    def get_mirror_state(self, hosts: Sequence[str] | None = None) -> Json:
        """The ledger's revision, and the ids of the active claims on each mirrored host."""
        return dict(self._call("get_mirror_state", hosts=hosts))

    def mirror_hosts(self, hosts: Sequence[Mapping[str, Any]], revision: int) -> Json:
        """Make hosts and their claims as they were read elsewhere, after revision `revision`."""
        return dict(self._call("mirror_hosts", hosts=hosts, revision=revision))

    def mirror_aggregates(self, aggregates: Mapping[str, Any], filters: Sequence[Any] = ()) -> Json:
        """Replace all mirrored aggregates, and the filters by which their owner isolates hosts."""
        return dict(self._call("mirror_aggregates", aggregates=aggregates, filters=list(filters)))

    def check_image(self, host: str, image: Mapping[str, Any]) -> Json:
        """Whether the filters that judge images let a host run this one."""
        return dict(self._call("check_image", host=host, image=image))


def plain_time(time: object) -> object:
    if isinstance(time, timedelta):
        return f"{time.total_seconds():+f}"
    return time.isoformat() if isinstance(time, datetime) else time
