"""How a table shows nested values, and how each format shows text."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from cliff import columns

from scheduler._cli.text import for_format, printable

#: Writes one entry of a list.
Line = Callable[[Any], str]
#: Gives what a table shows in a value's place.
Words = Callable[[Any], object]


class _InATable(columns.FormattableColumn[Any]):
    def __init__(self, value: object, words: Words | None, line: Line) -> None:
        super().__init__(value)
        self._words, self._line = words, line

    def human_readable(self) -> str:
        if (value := _printable(self.machine_readable())) is None:
            return ""
        value = self._words(value) if self._words else value
        if isinstance(value, Mapping):
            return "\n".join(f"{key}: {inline(entry)}" for key, entry in value.items())
        return "\n".join(map(self._line, value)) if isinstance(value, list) else str(value)


def cell(
    value: object, output_format: str, words: Words | None = None, line: Line | None = None
) -> object:
    """A value that stays text for whatever reads this format."""
    if output_format in ("json", "yaml"):
        return value
    if output_format == "table" and (words or not isinstance(value, int | float)):
        return _InATable(value, words, line or inline)
    if value is None or isinstance(value, Mapping | list):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return for_format(value, output_format) if isinstance(value, str) else value


def is_blank(value: object) -> bool:
    return value is None or value is False or value in ("", [], {})


def duration(seconds: float) -> str:
    from scheduler._model.durations import written

    return written(seconds)


def totals(allocations: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Each class's amount, over all providers."""
    amounts = Counter[str]()
    for some in allocations.values():
        amounts.update(some)
    return {name: round(amount, 3) for name, amount in sorted(amounts.items())}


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
