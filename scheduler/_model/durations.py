"""Lengths of time, as callers write them."""

import math
import re
from typing import Annotated

from pydantic import BeforeValidator

from scheduler._model.lease import HORIZON_S

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"


def seconds_in(raw: object) -> int:
    text = str(raw).strip().lower().removeprefix("+")
    sign, size = (-1, text[1:]) if text.startswith("-") else (1, text)
    if isinstance(raw, float) and math.isfinite(raw):
        seconds = raw
    elif re.fullmatch(NUMBER, size):
        seconds = sign * float(size)
    elif re.fullmatch(f"({NUMBER} ?[dhms] ?)+", size):
        parts = re.findall(f"({NUMBER}) ?([dhms])", size)
        seconds = sign * sum(float(number) * _UNITS[unit] for number, unit in parts)
    else:
        raise ValueError(f"must be seconds, or like 90m, 2h or 1d12h, not {text[:40]!r}")
    if seconds > HORIZON_S:
        raise ValueError("must be under 100 years")
    return math.ceil(round(seconds, 6))


def written(seconds: float) -> str:
    """As in `1d12h`, which `seconds_in` reads back."""
    parts, left = [], int(seconds)
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        parts += [f"{count}{unit}"] * bool(count)
    return "".join(parts) or "0s"


def _duration(raw: object) -> int:
    if (seconds := seconds_in(raw)) <= 0:
        raise ValueError(f"must be more than zero, not {raw!r}")
    return seconds


#: Whole seconds, rounded up.
Duration = Annotated[int, BeforeValidator(_duration, json_schema_input_type=float | str)]
