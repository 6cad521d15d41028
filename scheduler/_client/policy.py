"""The calls on the policy and its workers, as Python methods."""

from collections.abc import Mapping, Sequence
from typing import Any

from scheduler._client.caller import Caller, Json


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
