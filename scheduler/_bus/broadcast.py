"""A message from the fanout, opened as cheaply as will tell who sent it."""

import bz2
import json
import zlib
from dataclasses import dataclass
from typing import Any, Self

import pydantic_core

from scheduler._model.input.limits import MAX_REPORT_SIZE, json_size

# oslo.messaging adds spaces and a context, and then wraps JSON in JSON, which may double it.
_MAX_BYTES = 4 * MAX_REPORT_SIZE
_INFLATERS: dict[str, Any] = {
    "application/x-gzip": zlib.decompressobj,
    "application/x-bz2": bz2.BZ2Decompressor,
}


@dataclass(frozen=True, slots=True)
class Broadcast:
    #: In bytes.
    size: int
    #: Not checked yet.
    report: object = None
    #: Why it has no report.
    defect: str | None = None

    @classmethod
    def of(cls, message: Any) -> Self:
        body = message.body
        try:
            if compression := (message.headers or {}).get("compression"):
                body = _INFLATERS[compression]().decompress(body, _MAX_BYTES + 1)
            if len(body) > _MAX_BYTES:
                raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes")
            report = _report_in(body)
            if len(body) > MAX_REPORT_SIZE:
                json_size(report, MAX_REPORT_SIZE, "report")  # now, as it may be kept a while
            return cls(len(body), report)
        except Exception as problem:
            return cls(min(len(body), _MAX_BYTES), defect=repr(problem)[:200])

    @property
    def sender(self) -> str:
        name = self._field("name")
        return str(name)[:255] if isinstance(name, str | int | float) else ""

    def is_older_than(self, other: "Broadcast") -> bool:
        ours, theirs = self._field("seq"), other._field("seq")
        is_same_boot = self._field("boot_id") == other._field("boot_id")
        return is_same_boot and isinstance(ours, int) and isinstance(theirs, int) and ours < theirs

    def _field(self, key: str) -> object:
        return self.report.get(key) if isinstance(self.report, dict) else None


def _report_in(body: bytes | str) -> object:
    cast = _decoded(body)
    if "oslo.message" in cast:
        cast = _decoded(cast["oslo.message"])
    if cast["method"] != "update_capabilities":
        raise ValueError(f"its method is {str(cast['method'])[:80]!r}")
    return cast["args"]["report"]


def _decoded(text: bytes | str) -> Any:
    try:
        return pydantic_core.from_json(text)
    except (ValueError, TypeError):
        # This takes twice as long, but also reads UTF-16, lone surrogates and deep nesting.
        return json.loads(text)
