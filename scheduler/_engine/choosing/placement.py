"""What placing a request comes to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from scheduler._engine.choosing.funnel import Rejection
from scheduler._engine.judging.conditions import UNHEARD
from scheduler._model.amounts import Allocations
from scheduler._model.claim import Claim
from scheduler._model.decision import Choice
from scheduler._model.request import Instance
from scheduler._model.results import Stage
from scheduler.errors import Unavailable


@dataclass(frozen=True, slots=True)
class Placement:
    instance: Instance
    host: str
    allocations: Allocations
    whole: bool
    alternates: tuple[str, ...]
    hints: dict[str, str]
    choice: Choice

    def trial(self) -> Claim:
        """A claim that holds this room in the table, though not in the ledger."""
        return self.claim(id=f"trial of {self.instance.uuid}", state="trial")

    def claim(self, **terms: Any) -> Claim:
        instance = self.instance
        return Claim(
            instance_uuid=instance.uuid,
            host=self.host,
            allocations=self.allocations,
            project_id=instance.project_id,
            whole=self.whole,
            group_name=instance.group.name if instance.group else None,
            **terms,
        )


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why the next instance found no host."""

    text: str
    #: It is `strict_hints` that refuses.
    for_hints: bool
    funnel: list[Stage] = field(default_factory=list)
    near_misses: list[Rejection] = field(default_factory=list)
    #: A search ran out of budget, so there may be a way after all.
    is_doubtful: bool = False


@dataclass(frozen=True, slots=True)
class Plan:
    placements: list[Placement]
    refusal: Refusal | None = None


def awaits_hosts(funnel: Iterable[Stage]) -> bool:
    return any(stage["stage"] == UNHEARD and stage["dropped"] for stage in funnel)


def check_is_final(funnel: Iterable[Stage], refusal: str) -> None:
    """While hosts that might do are unheard, the caller should only try again."""
    if awaits_hosts(funnel):
        raise Unavailable(f"hosts that might take it have not reported yet: {refusal}")
