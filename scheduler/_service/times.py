"""Times, as callers write them and read them."""

import math
import re
from datetime import UTC, datetime

from scheduler._model.durations import NUMBER, seconds_in
from scheduler._model.lease import HORIZON_S
from scheduler.errors import InvalidRequest

NOW, BEST_EFFORT = "now", "best-effort"


def moment(text: str, now: int) -> int:
    """The time that `+90m` or ISO 8601 stands for."""
    try:
        seconds = now + seconds_in(text[1:]) if text.startswith("+") else _absolute(text)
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
    if re.fullmatch(f"-{NUMBER}[dhms].*", text):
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
