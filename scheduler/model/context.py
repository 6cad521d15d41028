"""The context of a call: who is calling, and how the call got here."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field

from scheduler.errors import InvalidRequest
from scheduler.model.parsing import Name, Value, parse

# The keys that this project adds to an oslo.context.
TRIES = "scheduler_tries"
ABANDONED = "scheduler_abandoned"
FORWARDED = "scheduler_forwarded"


class Context(Value, extra="ignore"):
    user: Name | None = None
    user_id: Name | None = None
    project_id: Name | None = None
    roles: tuple[Name, ...] = ()
    #: An id for each send that brought the call here: the caller's, then any worker's.
    tries: tuple[Name, ...] = Field((), validation_alias=TRIES)
    #: Earlier sends that the sender gave up on, and that must no longer take effect.
    abandoned: tuple[Name, ...] = Field((), validation_alias=ABANDONED)
    #: A worker passed it on, so its topic is a step of its route and not the caller's choice.
    forwarded: bool = Field(False, validation_alias=FORWARDED)

    @classmethod
    def of(cls, raw: Mapping[str, Any]) -> Self:
        try:
            return parse(cls, dict(raw), InvalidRequest)
        except InvalidRequest as problem:
            raise InvalidRequest(f"context.{problem}") from None

    @property
    def is_operator(self) -> bool:
        is_empty = not (self.user or self.user_id or self.project_id or self.roles)
        return is_empty or any(role.lower() in ("admin", "service") for role in self.roles)

    def acts_for(self, project_id: str | None) -> bool:
        return self.is_operator or (project_id is not None and project_id == self.project_id)
