"""A stack as operators write it: plugins by name, with their options."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator

from scheduler._model.amounts import MAX_AMOUNT
from scheduler._model.input.parsing import Name, Number, Properties, Value, comma_separated

Multiplier = Annotated[Number, Field(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]

_NOVA_OPTION = re.compile(r"^\s*(enabled_filters|weight_classes)\s*=")


class _Entry(Value):
    """Written as one flat mapping, or as just the value of its `leading` key."""

    leading: ClassVar[str]
    options: Properties = Field(default_factory=dict)

    @classmethod
    def expand(cls, raw: object) -> object:
        if not isinstance(raw, Mapping):
            return {cls.leading: raw}
        if isinstance(raw.get("options"), Mapping) and raw.keys() <= cls.model_fields.keys():
            return raw
        options = dict(raw)
        own = {key: options.pop(key, None) for key in cls.model_fields if key != "options"}
        return own | {"options": options}

    def written(self) -> Any:
        """The shortest form that reads back as this."""
        full = self.model_dump(mode="json", exclude_defaults=True)
        if full.keys() == {self.leading}:
            return full[self.leading]
        if self.options.keys() & type(self).model_fields.keys():
            return full
        options = full.pop("options", {})
        return full | options


class PluginEntry(_Entry):
    leading = "name"
    name: Name


class WeigherEntry(_Entry):
    leading = "multiplier"
    #: The weigher, if the entry's key is a name of its own. So one weigher can be listed twice.
    plugin: Name | None = None
    #: None is the weigher's own default.
    multiplier: Multiplier | None = None


def short_name(name: str) -> str:
    """nova.conf names weighers by dotted path."""
    return name.rpartition(".")[2] if name.startswith("nova.scheduler.") else name


def pasted(raw: object) -> Any:
    """A line of nova.conf, with or without its option's name, as a list."""
    return comma_separated(_NOVA_OPTION.sub("", raw)) if isinstance(raw, str) else raw


Filters = Annotated[tuple[PluginEntry, ...], BeforeValidator(pasted)]


class StackSpec(Value):
    driver: PluginEntry = PluginEntry(name="filter")
    filters: Filters = ()
    weighers: dict[Name, WeigherEntry] = Field(default_factory=dict)

    @field_validator("weighers", mode="before")
    @classmethod
    def _names_alone_will_do(cls, raw: object) -> object:
        names = pasted(raw)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return {name: {} for name in names}
        return raw

    @property
    def gives_whole_hosts(self) -> bool:
        return self.driver.name == "baremetal"

    def written(self) -> dict[str, Any]:
        return {
            "driver": self.driver.written(),
            "filters": [entry.written() for entry in self.filters],
            "weighers": {name: entry.written() for name, entry in self.weighers.items()},
        }


_USUAL_FILTERS = [
    "ComputeCapabilitiesFilter",
    "ImagePropertiesFilter",
    "SameHostFilter",
    "DifferentHostFilter",
]
#: These exist until a fleet file redefines them.
BUILT_IN = {
    name: StackSpec.model_validate(
        {"filters": _USUAL_FILTERS, "weighers": weighers | {"DeviceWeigher": -1000.0}}
    )
    for name, weighers in {
        "default": {"RAMWeigher": 1.0},
        "gpu-packing": {"FragmentationWeigher": 1.0, "ProximityWeigher": 10.0},
    }.items()
}
