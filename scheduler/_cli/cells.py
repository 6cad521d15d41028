"""How a table shows nested values, and how each format shows text."""

from collections.abc import Callable, Mapping
from typing import Any

from cliff import columns

from scheduler._cli.text import for_format, printable

#: Writes one entry of a list.
Line = Callable[[Any], str]


class _Nested(columns.FormattableColumn[Any]):
    def __init__(self, value: object, line: Line) -> None:
        super().__init__(value)
        self._line = line

    def human_readable(self) -> str:
        value = _printable(self.machine_readable())
        if isinstance(value, Mapping):
            return "\n".join(f"{key}: {inline(entry)}" for key, entry in value.items())
        if isinstance(value, list):
            return "\n".join(map(self._line, value))
        return ""


def cell(value: object, line: Line | None = None) -> object:
    is_nested = value is None or isinstance(value, Mapping | list)
    return _Nested(value, line or inline) if is_nested else value


def as_text(value: object, output_format: str) -> object:
    """A cell that stays text for whatever reads this format."""
    if output_format in ("json", "yaml"):
        return value
    if isinstance(value, columns.FormattableColumn) and output_format != "table":
        value = str(value.machine_readable())
    return for_format(value, output_format) if isinstance(value, str) else value


def _printable(value: Any) -> Any:
    """Text by text, so that the only line breaks in a cell are our own."""
    if isinstance(value, Mapping):
        return {_printable(key): _printable(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) else value


def inline(value: object, nested: bool = False) -> str:
    if isinstance(value, Mapping):
        if set(value) == {"host"}:
            return str(value["host"])
        text = " ".join(f"{key}={inline(entry, True)}" for key, entry in value.items())
    elif isinstance(value, list):
        text = ", ".join(inline(entry, True) for entry in value)
    elif isinstance(value, str):
        # After a key and its =, the spec "= 1" would read as "== 1".
        return repr(value) if nested and value.startswith("=") else value
    else:
        return f"{value:.4g}" if isinstance(value, float) and abs(value) < 1000 else str(value)
    return f"({text})" if nested else text
