"""The calls of a gateway, as Python methods."""

from collections.abc import Mapping, Sequence
from typing import Any

from scheduler._client.caller import Caller, Json


class MirrorCalls(Caller):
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
