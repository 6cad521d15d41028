"""Times and durations, as callers write them and read them."""

import math
import re
from datetime import UTC, datetime
from typing import Annotated

from pydantic import BeforeValidator

from scheduler.errors import InvalidRequest
from scheduler.model.lease import HORIZON_S

NOW, BEST_EFFORT = "now", "best-effort"

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"


def _seconds(raw: object) -> int:
    text = str(raw).strip().lower().removeprefix("+")
    sign, size = (-1, text[1:]) if text.startswith("-") else (1, text)
    if isinstance(raw, float) and math.isfinite(raw):
        seconds = raw
    elif re.fullmatch(_NUMBER, size):
        seconds = sign * float(size)
    elif re.fullmatch(f"({_NUMBER} ?[dhms] ?)+", size):
        parts = re.findall(f"({_NUMBER}) ?([dhms])", size)
        seconds = sign * sum(float(number) * _UNITS[unit] for number, unit in parts)
    else:
        raise ValueError(f"must be seconds, or like 90m, 2h or 1d12h, not {text[:40]!r}")
    if seconds > HORIZON_S:
        raise ValueError("must be under 100 years")
    return math.ceil(round(seconds, 6))


def _duration(raw: object) -> int:
    if (seconds := _seconds(raw)) <= 0:
        raise ValueError(f"must be more than zero, not {raw!r}")
    return seconds


#: Whole seconds, rounded up.
Duration = Annotated[int, BeforeValidator(_duration)]


def moment(text: str, now: int) -> int:
    """The time that `+90m` or ISO 8601 stands for."""
    try:
        seconds = now + _seconds(text[1:]) if text.startswith("+") else _absolute(text)
    except ValueError as problem:
        raise InvalidRequest(f"start: {problem}") from None
    if seconds < now:
        raise InvalidRequest(f"start: {text} is in the past; it is now {iso_time(now)}")
    if seconds > now + HORIZON_S:
        raise InvalidRequest("start: must be under 100 years ahead")
    return seconds


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _absolute(text: str) -> int:
    if re.fullmatch(f"-{_NUMBER}[dhms].*", text):
        return 0
    try:
        time = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError(
            f"must be {NOW}, {BEST_EFFORT}, like +90m, or like 2030-01-31T09:00:00Z; "
            f"not {text[:40]!r}"
        ) from None
    if time.tzinfo is None:
        raise ValueError(f"{text} has no time zone: end it with Z, or with an offset like +01:00")
    return math.ceil(time.timestamp())
