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


def shared(kind: Callable[[], Any], unless: Callable[[Any], bool] | None = None) -> WrapValidator:
    """Annotates a type that nobody changes, and whose input has been measured.

    `kind` returns that type, so it may be defined later. `unless` knows input that seldom recurs.
    """
    return WrapValidator(_Shelf(kind, unless).take)


class _Shelf:
    def __init__(self, kind: Callable[[], Any], unless: Callable[[Any], bool] | None) -> None:
        self._kind = kind
        self._is_rare = unless
        self._adapter: TypeAdapter[Any] | None = None
        #: By their input. None stands for input that is not flawless.
        self._kept: dict[bytes, Any] = {}

    def take(self, raw: Any, check: ValidatorFunctionWrapHandler) -> Any:
        if self._is_rare and self._is_rare(raw):
            return check(raw)
        try:
            # Unlike Python's equality, this tells 1 from 1.0 and true.
            key = marshal.dumps(raw, _MARSHAL_FORMAT)
        except ValueError:  # not of Python's own plain types
            key = b""
        value = self._kept.get(key, _UNSEEN)
        if value is _UNSEEN:
            if not 0 < len(key) <= _LARGEST_BYTES:
                return check(raw)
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
