"""A server group: instances of one project that are kept together, or apart."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from scheduler._model.input.parsing import Name, NameSet, NotBoolean, Value

#: The level at which each host is a domain of its own.
HOST = "host"


class Group(Value):
    name: Name
    policy: Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity", "same-rack"]
    level: Name = HOST
    max_per_domain: Annotated[int, Field(ge=1, lt=2**31), NotBoolean] | None = None
    #: Instances that count as members although they were placed some other way.
    members: NameSet = ()

    @classmethod
    def expand(cls, raw: object) -> object:
        if not isinstance(raw, Mapping) or raw.get("policy") != "same-rack":
            return raw
        if raw.get("level") not in (None, "rack"):
            raise ValueError(
                "level: same-rack is affinity at rack; for another level, say affinity"
            )
        return {**raw, "policy": "affinity", "level": "rack"}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.max_per_domain and self.policy != "anti-affinity":
            raise ValueError(f"max_per_domain: is for anti-affinity, not {self.policy}")
        return self

    @property
    def is_soft(self) -> bool:
        return self.policy.startswith("soft")

    @property
    def attracts(self) -> bool:
        return "anti" not in self.policy

    @property
    def limit(self) -> int:
        return self.max_per_domain or 1

    @property
    def rule(self) -> str:
        """What all of its members agree on, in words."""
        limit = f" with max_per_domain {self.limit}" if self.limit > 1 else ""
        return f"{self.policy} at {self.level}{limit}"
