"""The calls on hosts, as Python methods."""

from collections.abc import Mapping, Sequence
from typing import Any

from scheduler._client.caller import Caller, Json


class HostCalls(Caller):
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
