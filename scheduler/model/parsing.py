"""The field types that outside input is made of, and errors that name the field."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar
from uuid import UUID

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from scheduler.errors import SchedulerError

# Well inside what the JSON parser accepts, so that whatever is stored can be read back.
MAX_DEPTH = 32
_MAX_NAME = 255
_ERRORS_SHOWN = 3
_WORDING = {
    "extra_forbidden": "unknown key",
    "missing": "is required",
    "model_type": "must be a mapping",
    "dict_type": "must be a mapping",
    "tuple_type": "must be a list",
    "recursion_loop": "is nested too deeply",
}


class Value(BaseModel):
    """An immutable value from outside. A null counts as an absent key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, raw: object) -> object:
        raw = cls.expand(raw)
        if isinstance(raw, dict) and None in raw.values():
            return {k: v for k, v in raw.items() if v is not None or k not in cls.model_fields}
        return raw

    @classmethod
    def expand(cls, raw: object) -> object:
        """Turn a short form into the full mapping."""
        return raw


def _text(raw: object) -> str:
    if isinstance(raw, bool):
        return str(raw).lower()
    if not isinstance(raw, str | int | float | UUID):
        raise ValueError(f"must be text, not {_shown(raw)}")
    text = str(raw)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError("is not valid Unicode")
    return text


def _name(raw: object) -> str:
    name = _text(raw)
    if not name.strip() or len(name) > _MAX_NAME or not name.isprintable():
        raise ValueError(f"must be 1 to {_MAX_NAME} printable characters, not {_shown(raw)}")
    return name


def _plain(raw: object, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"is nested more than {MAX_DEPTH} deep")
    if isinstance(raw, str):
        return _text(raw)
    if isinstance(raw, int) and raw.bit_length() > 64:
        raise ValueError("must fit in 64 bits, or be given as text")
    if raw is None or isinstance(raw, int) or (isinstance(raw, float) and math.isfinite(raw)):
        return raw
    if isinstance(raw, Mapping):
        return {_text(key): _plain(value, depth + 1) for key, value in raw.items()}
    if isinstance(raw, list | tuple):
        return [_plain(item, depth + 1) for item in raw]
    raise ValueError(f"must be a JSON value, not {_shown(raw)}")


def _not_boolean(raw: object) -> object:
    if isinstance(raw, bool):
        raise ValueError(f"must be a number, not {str(raw).lower()}")
    return raw


Text = Annotated[str, BeforeValidator(_text)]
Name = Annotated[str, BeforeValidator(_name)]
NameSet = Annotated[tuple[Name, ...], AfterValidator(lambda names: tuple(sorted(set(names))))]
Properties = dict[Name, Annotated[Any, BeforeValidator(lambda raw: _plain(raw))]]
NotBoolean = BeforeValidator(_not_boolean)

V = TypeVar("V", bound=BaseModel)


def parse(kind: type[V], raw: object, error: type[SchedulerError]) -> V:
    """Check `raw` as a `kind`, or raise `error` with the field and the cause."""
    try:
        return kind.model_validate(raw)
    except ValidationError as problem:
        raise error(describe(problem.errors())) from None


def describe(problems: list[ErrorDetails]) -> str:
    """One line for the first few problems."""
    parts = [_describe(problem) for problem in problems[:_ERRORS_SHOWN]]
    if len(problems) > _ERRORS_SHOWN:
        parts.append(f"and {len(problems) - _ERRORS_SHOWN} more")
    return "; ".join(parts)


def field_of(problem: ErrorDetails) -> str:
    """Where a problem lies, as in `hosts[2].inventory.VCPU`."""
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step if step.isprintable() else repr(step)}"
        for step in problem["loc"]
        # Bracketed steps are pydantic's marks for a key, or for one side of a union.
        if not str(step).startswith("[")
    )
    return "".join(steps).removeprefix(".")


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an error about `name`: the nearest known name, if one is near."""
    folded = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), folded, n=1, cutoff=0.7)
    return f"; did you mean {folded[close[0]]!r}?" if close else ""


def _describe(problem: ErrorDetails) -> str:
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
    elif problem["type"] in _WORDING:
        cause = _WORDING[problem["type"]]
    else:
        expected = problem["msg"].replace("Input should", "must").partition(", unable to")[0]
        cause = f"{expected}, not {_shown(problem['input'])}"
    field = field_of(problem)
    return f"{field}: {cause}" if field else cause


def _shown(raw: object) -> str:
    if isinstance(raw, Mapping):
        return "a mapping"
    if isinstance(raw, list | tuple):
        return "a list"
    shown = "a huge number" if isinstance(raw, int) and raw.bit_length() > 128 else repr(raw)
    return shown if len(shown) <= 40 else f"{shown[:40]}..."
