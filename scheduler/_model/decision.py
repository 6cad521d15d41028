"""The record of a decision, which `why` shows and a preview replays."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, NotRequired

# pydantic needs this one before Python 3.12.
from typing_extensions import TypedDict


class Stage(TypedDict):
    stage: str
    dropped: int
    left: int


class Leader(TypedDict):
    host: str
    score: float
    shares: dict[str, float]


class Choice(TypedDict):
    """How one instance got its host."""

    host: str
    funnel: list[Stage]
    ranked: list[Leader]


class NearestMiss(TypedDict):
    relax: str
    host: str
    why: str


class Attempt(TypedDict):
    """An aggregate that was tried, and refused."""

    aggregate: str
    stack: str
    refusal: str
    for_hints: bool
    #: A search ran out of budget, so there may be a way after all.
    is_doubtful: NotRequired[bool]
    funnel: list[Stage]
    nearest_miss: NearestMiss | None


@dataclass(frozen=True, slots=True)
class Decision:
    request_id: str
    call: str
    decided_at: float
    project_id: str | None
    policy_version: int
    request: dict[str, Any]
    tried: list[Attempt] = field(default_factory=list)
    #: The whole message, if no aggregate placed it. Otherwise the rest say how one did.
    refusal: str | None = None
    aggregate: str | None = None
    stack: str | None = None
    draw: str = ""
    hints: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


#: Each instance of a decision, with its choice unless it was refused.
Choices = dict[str, Choice | None]


class Replay(NamedTuple):
    number: int
    decision: Decision
    #: For each instance, the last decision's number while it was there, or None if it still is.
    ends: dict[str, int | None]
