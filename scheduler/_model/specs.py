"""The language of extra specs, such as `s== fermi` and `>= 2`, and picking hosts by it."""

import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from scheduler._model.input.parsing import CommaList, Name, Text, Value, as_list

_NUMERIC: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_LEXICAL: dict[str, Callable[[str, str], bool]] = {
    "s==": operator.eq,
    "s!=": operator.ne,
    "s>=": operator.ge,
    "s<=": operator.le,
    "s>": operator.gt,
    "s<": operator.lt,
}
_LONGEST_FIRST = sorted([*_NUMERIC, *_LEXICAL, "<or>", "<in>", "<all-in>"], key=len, reverse=True)
_OPERATOR = re.compile(rf"\s*({'|'.join(_LONGEST_FIRST)})(.*)", re.DOTALL)
# With one dot it is a decimal number, as in Nova, unless its key names a GPU's software.
_VERSION = re.compile(r"\s*v?([0-9]{1,20}(?:\.[0-9]{1,20}){2,})([-+_~].*)?\s*")
_OF_A_VERSION = re.compile("(.*[^a-z])?(driver|cuda|rocm)(_version)?", re.I)
_SHORT_VERSION = re.compile(r"\s*v?([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*")


@dataclass(frozen=True, slots=True)
class Requirement:
    """A parsed extra spec. The operator of plain text is empty."""

    operator: str
    operands: tuple[str, ...]

    @property
    def is_numeric(self) -> bool:
        return self.operator in _NUMERIC

    def matches(self, reported: object, key: str = "") -> bool:
        operands, value = self.operands, str(reported)
        if isinstance(reported, bool):
            # Nova spells a boolean as Python does; YAML and JSON users do not.
            operands = tuple(o.title() if o in ("true", "false") else o for o in operands)
        if self.is_numeric:
            pair = comparable(value, operands[0], key)
            return pair is not None and _NUMERIC[self.operator](*pair)
        if self.operator in _LEXICAL:
            return _LEXICAL[self.operator](value, operands[0])
        if self.operator in ("<in>", "<all-in>"):
            return all(operand in value for operand in operands)
        return value in operands


@functools.lru_cache(maxsize=256)
def parse_requirement(text: str) -> Requirement:
    """Raises ValueError for an operator that lacks a usable operand."""
    found = _OPERATOR.fullmatch(text)
    if not found:
        return Requirement("", (text,))
    symbol, rest = found.groups()
    operands = [rest.strip()]
    if symbol == "<or>":
        operands = [alternative.strip() for alternative in rest.split("<or>")]
    elif symbol == "<all-in>":
        operands = rest.split()
    if not operands or not all(operands):
        raise ValueError(f"{symbol!r} needs a value after it, in {text!r}")
    # A host's suffix, as in 5.15.0-generic, is ignored. One that is asked for must not be.
    version = _VERSION.fullmatch(rest)
    if symbol in _NUMERIC and to_number(rest) is None and not (version and not version[2]):
        if symbol in ("<", ">", "=") and not rest[0].isspace():
            return Requirement("", (text,))  # such as "<none>": text, not a comparison
        lexical = "s==" if symbol == "=" else f"s{symbol}"
        as_text = f"; {lexical!r} compares text"
        raise ValueError(f"{symbol!r} needs a number, not {operands[0]!r}{as_text}")
    return Requirement(symbol, tuple(dict.fromkeys(operands)))


def capability_path(key: str) -> tuple[str, ...] | None:
    """The capability that an extra spec's key names, or None if it is in another scope."""
    scope, *path = key.split(":")
    if not path:
        return (scope,)
    return tuple(path) if scope == "capabilities" else None


def metadata_key(key: str) -> str | None:
    """The aggregate metadata that an extra spec's key names, or None if it is in another scope."""
    scope, scoped, rest = key.partition(":")
    if not scoped:
        return key
    return rest if scope == "aggregate_instance_extra_specs" else None


def is_version(text: str) -> bool:
    return bool(_VERSION.fullmatch(text))


def is_measurable(text: str) -> bool:
    return to_number(text) is not None or is_version(text)


def comparable(left: str, right: str, key: str = "") -> tuple[Any, Any] | None:
    """Two versions, which compare part by part, if either or their key says so. Else numbers."""
    found = [_VERSION.fullmatch(text) or _SHORT_VERSION.fullmatch(text) for text in (left, right)]
    are_versions = is_version(left) or is_version(right) or _OF_A_VERSION.fullmatch(key)
    if are_versions and found[0] and found[1]:
        return _parts(found[0][1]), _parts(found[1][1])
    numbers = to_number(left), to_number(right)
    return None if None in numbers else numbers


def _parts(version: str) -> tuple[int, ...]:
    """Trailing zeros go, so that 12.4 equals 12.4.0."""
    return tuple(map(int, re.sub(r"(\.0+)+$", "", version).split(".")))


def to_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _parses(spec: str) -> str:
    parse_requirement(spec)
    return spec


Spec = Annotated[Text, AfterValidator(_parses)]
Capabilities = dict[Name, Annotated[tuple[Spec, ...], BeforeValidator(as_list)]]


class HostQuery(Value):
    capabilities: Capabilities = Field(default_factory=dict)
    #: `!TRAIT` asks for the hosts without it.
    traits: CommaList = ()
    topology: dict[Name, Name] = Field(default_factory=dict)
