"""The calls, as Python methods."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from scheduler.model.request import with_ids

Json = dict[str, Any]


class Caller(abc.ABC):
    @abc.abstractmethod
    def _call(self, method: str, /, **arguments: Any) -> Any: ...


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
        project_id: str | None = None,
        orphans: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Json]:
        """The claims that hold capacity."""
        which = {"host": host, "project_id": project_id, "orphans": orphans}
        return list(self._call("list_claims", **which, after=after, limit=limit))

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
        after: int | None = None,
        limit: int | None = None,
    ) -> list[Json]:
        """The last decisions, or only refusals, newest first."""
        which = {"project_id": project_id, "refused": refused}
        return list(self._call("list_decisions", **which, after=after, limit=limit))

    def describe_hints(
        self, aggregate: str | None = None, request: Mapping[str, Any] | None = None
    ) -> list[Json]:
        """The hints honoured in an aggregate, on a request's route, or anywhere."""
        return list(self._call("describe_hints", aggregate=aggregate, request=request))


class HostCalls(Caller):
    def get_host(self, name: str) -> Json:
        return dict(self._call("get_host", name=name))

    def list_hosts(
        self,
        *,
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


class PolicyCalls(Caller):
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

    def policy_history(self, limit: int | None = None) -> list[Json]:
        """Who made each version and when, newest first."""
        return list(self._call("policy_history", limit=limit))

    def policy_diff(self, old: int | None = None, new: int | None = None) -> list[Json]:
        """By default `new` is the current version, and `old` the one before `new`."""
        return list(self._call("policy_diff", old=old, new=new))

    def rollback(self, version: int, *, if_version: int | None = None) -> Json:
        """Make a new version with an old one's stacks, aggregates and flavors."""
        return dict(self._call("rollback", version=version, if_version=if_version))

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

    def add_hosts(self, aggregate: str, hosts: Sequence[str]) -> Json:
        return dict(self._call("add_hosts", aggregate=aggregate, hosts=hosts))

    def remove_hosts(self, aggregate: str, hosts: Sequence[str]) -> Json:
        return dict(self._call("remove_hosts", aggregate=aggregate, hosts=hosts))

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
