"""A call as its caller saw it. It was repeated for as long as it was `Unavailable`."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Try:
    sent: float
    ended: float | None = None
    error: str | None = None
    message: str = ""


@dataclass
class Call:
    who: str
    method: str
    arguments: dict[str, Any]
    tries: list[Try] = field(default_factory=list)
    result: Any = None

    @property
    def sent(self) -> float:
        """It took effect no sooner than this,"""
        return self.tries[0].sent

    @property
    def answered(self) -> float:
        """and, if at all, no later than this."""
        last = self.tries[-1]
        return last.ended if last.ended and last.error != "Unavailable" else math.inf

    @property
    def error(self) -> str | None:
        """What it was refused with. Such a call has left nothing behind."""
        return self.tries[-1].error if self.answered < math.inf else None

    @property
    def message(self) -> str:
        return self.tries[-1].message

    @property
    def has_succeeded(self) -> bool:
        return self.answered < math.inf and not self.error

    @property
    def request(self) -> dict[str, Any]:
        return self.arguments.get("request") or {}
