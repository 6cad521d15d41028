"""Who is calling, and for which projects they may act."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from scheduler.errors import Forbidden, InvalidRequest
from scheduler.model.claim import Claim
from scheduler.model.parsing import Name, Value, parse
from scheduler.model.request import Request


class _Context(Value, extra="ignore"):
    """The part of an oslo.context that matters here."""

    user: Name | None = None
    user_id: Name | None = None
    project_id: Name | None = None
    roles: tuple[Name, ...] = ()


@dataclass(frozen=True, slots=True)
class Caller:
    project_id: str | None
    is_operator: bool

    @classmethod
    def of(cls, context: Mapping[str, Any]) -> Self:
        try:
            given = parse(_Context, dict(context), InvalidRequest)
        except InvalidRequest as problem:
            raise InvalidRequest(f"context.{problem}") from None
        is_empty = not (given.user or given.user_id or given.project_id or given.roles)
        has_role = any(role.lower() in ("admin", "service") for role in given.roles)
        return cls(given.project_id, is_empty or has_role)

    def owning(self, request: Request) -> Request:
        """The request, for the caller's project unless it names another that is allowed."""
        project = request.project_id or self.project_id
        if not self._acts_for(project):
            raise Forbidden("request.project_id: the caller may act only for its own project")
        return request.model_copy(update={"project_id": project})

    def owns(self, claim: Claim) -> bool:
        return self._acts_for(claim.project_id)

    def _acts_for(self, project: str | None) -> bool:
        return self.is_operator or (project is not None and project == self.project_id)
