"""Filters on an instance's image."""

from collections.abc import Iterator

from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins.base import Check, SteadyFilter
from scheduler._model.input.parsing import Name
from scheduler._model.request import Instance

_OLDER_KEYS = {
    "hw_architecture": "architecture",
    "img_hv_type": "hypervisor_type",
    "hw_vm_mode": "vm_mode",
}
_SYNONYMS = {"amd64": "x86_64", "i386": "i686", "hv": "hvm"}


class ImagePropertiesFilter(SteadyFilter):
    """Passes hosts with a `supported_instances` triple that holds all that the image asks for."""

    judges_image = True

    def __init__(self, image_properties_default_architecture: Name | None = None) -> None:
        self._defaults = {"hw_architecture": image_properties_default_architecture}

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        given = instance.image_properties
        values = (
            given.get(key) or given.get(older) or self._defaults.get(key)
            for key, older in _OLDER_KEYS.items()
        )
        wanted = tuple(_canonical(value) for value in values if value)
        if not wanted:
            return
        shown = "/".join(wanted)

        def why(host: Host) -> str:
            offered = ", ".join("/".join(triple) for triple in _supported(host)) or "none"
            return f"the image needs {shown}; its supported_instances: {offered}"

        passes = table.facts("supported_instances", _supported).where(
            wanted, lambda triples: any(set(wanted) <= set(triple) for triple in triples)
        )
        yield Check(passes, f"unable to run {shown}", why)


def _supported(host: Host) -> tuple[tuple[str, ...], ...]:
    triples = host.facts.get("supported_instances")
    if not isinstance(triples, list):
        return ()
    return tuple(tuple(map(_canonical, triple)) for triple in triples if isinstance(triple, list))


def _canonical(value: object) -> str:
    text = str(value).lower()
    return _SYNONYMS.get(text, text)
