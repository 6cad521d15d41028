"""One parsed copy for the parts that many values have in common.

A fleet has a few kinds of machine, so most of a report is the same as in thousands of others.
Looking such a part up costs far less time than checking it, and no memory.
"""

import marshal
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

_KEPT = 2048
_LARGEST_BYTES = 2048
# Later formats depend on which of the objects are referred to twice.
_MARSHAL_FORMAT = 2
_UNSEEN = object()


def spelling(raw: Any) -> bytes | None:
    """Equal only for input that is the same throughout, so not for 1, 1.0 and true.

    None for input that is not of Python's own plain types. Its size must have been checked.
    """
    try:
        return marshal.dumps(raw, _MARSHAL_FORMAT)
    except ValueError:
        return None


def shared(kind: Callable[[], Any]) -> WrapValidator:
    """Annotates a type that nobody changes. `kind` returns it, so it may be defined later."""
    return WrapValidator(_Shelf(kind).take)


class _Shelf:
    def __init__(self, kind: Callable[[], Any]) -> None:
        self._kind = kind
        self._adapter: TypeAdapter[Any] | None = None
        #: By spelling. None stands for input that is not flawless.
        self._kept: dict[bytes, Any] = {}

    def take(self, raw: object, check: ValidatorFunctionWrapHandler) -> Any:
        key = spelling(raw)
        if key is None or len(key) > _LARGEST_BYTES:
            return check(raw)
        value = self._kept.get(key, _UNSEEN)
        if value is _UNSEEN:
            if len(self._kept) >= _KEPT:
                self._kept.clear()
            value = self._kept[key] = self._flawless(raw)
        return check(raw) if value is None else value

    def _flawless(self, raw: object) -> Any:
        """Not by the caller's own check, which may ignore keys that the next caller must refuse."""
        self._adapter = self._adapter or TypeAdapter(self._kind())
        try:
            return self._adapter.validator.validate_python(raw)
        except ValidationError:
            return None
