"""The calls of a gateway, as Python methods."""

from collections.abc import Mapping, Sequence
from typing import Any

from scheduler._client.caller import Caller, Json


class MirrorCalls(Caller):
    def mirror_state(self, hosts: Sequence[str] | None = None) -> Json:
        """The ledger's revision, and the ids of the active claims on each mirrored host."""
        return dict(self._call("mirror_state", hosts=hosts))

    def mirror_hosts(self, hosts: Sequence[Mapping[str, Any]], as_of: int) -> Json:
        """Make hosts and their claims as they were read elsewhere, after revision `as_of`."""
        return dict(self._call("mirror_hosts", hosts=hosts, as_of=as_of))

    def mirror_aggregates(self, aggregates: Mapping[str, Any]) -> Json:
        """Replace all mirrored aggregates. What an operator has given them here stays."""
        return dict(self._call("mirror_aggregates", aggregates=aggregates))

    def check_image(self, host: str, image: Mapping[str, Any]) -> Json:
        """Whether the filters that judge images let a host run this one."""
        return dict(self._call("check_image", host=host, image=image))
