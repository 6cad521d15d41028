"""Keeps users' text from driving a terminal, a shell or a spreadsheet, or forging a log line."""

import logging
import re


def printable(text: str) -> str:
    """With each character that does not print written as in Python: `\\n`, `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def for_format(text: str, output_format: str) -> str:
    """A cell for one of cliff's formats other than JSON and YAML, which escape it themselves."""
    text = printable(text)
    if output_format == "csv" and text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    # cliff puts it in double quotes, and escapes only those.
    return re.sub(r"[\\$`]", r"\\\g<0>", text) if output_format == "shell" else text


class _EscapingFormatter(logging.Formatter):
    """Acts on the finished line, because oslo.log adds the caller's context and errors to it."""

    def __init__(self, inner: logging.Formatter | None) -> None:
        super().__init__()
        self._inner = inner or logging.Formatter()

    def format(self, record: logging.LogRecord) -> str:
        text = self._inner.format(record)
        # Only a traceback takes several lines, and none of those starts as a record does.
        lines = text.split("\n") if record.exc_info else [text]
        return "\n    ".join(map(printable, lines))


def escape_logs() -> None:
    """Call it whenever handlers have been set up."""
    for logger in logging.root, *list(logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if not isinstance(handler.formatter, _EscapingFormatter):
                handler.setFormatter(_EscapingFormatter(handler.formatter))
