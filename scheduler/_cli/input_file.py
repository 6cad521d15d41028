"""A YAML or JSON file that a command was given, and the lines of what a call finds wrong in it."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scheduler._model.input.limits import MAX_ARGUMENT_SIZE, MAX_FLEET_SIZE
from scheduler.errors import InvalidPolicy, InvalidRequest

_ENDS_A_KEY = ".[: "


class InputFile:
    """Holds a mapping. `-` is standard input, and None stands for an empty mapping.

    By its `error` it is a request or a fleet. With `within`, it is that entry of a fleet.
    """

    def __init__(
        self,
        path: str | None,
        error: type[InvalidPolicy | InvalidRequest],
        within: tuple[str, ...] = (),
    ) -> None:
        from scheduler._model.input.documents import content_of, load_document
        from scheduler._model.input.parsing import check_scalar
        from scheduler._model.policy import Fleet
        from scheduler._model.request import Request

        def check(steps: tuple[str | int, ...], text: str) -> None:
            check_scalar(Fleet if error is InvalidPolicy else Request, (*within, *steps), text)

        self._path, self._error, self._content = path, error, b"{}"
        limit = MAX_FLEET_SIZE if error is InvalidPolicy else MAX_ARGUMENT_SIZE
        try:
            if path == "-":
                self._content = content_of(sys.stdin.buffer)
            elif path is not None:
                with Path(path).open("rb") as stream:
                    self._content = content_of(stream)
            value = load_document(self._content, limit, check)
        except OSError as problem:
            raise error(f"{path}: {problem.strerror}") from None
        except ValueError as problem:
            raise error(f"{path}: {problem}") from None
        if not isinstance(value, dict):
            raise error(f"{path}: {'is empty' if value is None else 'must hold a mapping'}")
        self.value: dict[str, Any] = value

    @contextlib.contextmanager
    def locating_errors(self, root: str = "", sent: object = None) -> Iterator[None]:
        """Add the file and lines to an error. Only its message crosses the bus, so that is read.

        `root` is what the call names the file's value. `sent` is that value as options changed it.
        """
        from scheduler._model.input.documents import lines_of

        try:
            yield
        except self._error as problem:
            sent = self.value if sent is None else sent
            parts = str(problem).split("; ")
            places = [self._path_to(part, root, sent) for part in parts]
            is_all_ours = sent == self.value and parts[0].startswith(root)
            if self._path is None or not (any(places) or is_all_ours):
                raise
            lines = lines_of(self._content, places) if any(places) else [0] * len(parts)
            placed = (f"line {n}: {p}" if n else p for n, p in zip(lines, parts, strict=True))
            raise self._error(f"{self._path}: {'; '.join(placed)}") from None

    def _path_to(self, message: str, root: str, sent: Any) -> tuple[str | int, ...]:
        """The keys and indexes of the field that a message starts with, if the file gave it."""
        if not message.startswith(root):
            return ()
        rest, written, steps = message.removeprefix(root), self.value, []
        while step := _first_key(sent, rest):
            key, rest = step
            if type(written) is not type(sent) or (isinstance(key, str) and key not in written):
                return ()
            if isinstance(written, list) and written != sent:
                return ()
            steps.append(key)
            written, sent = written[key], sent[key]  # type: ignore[index]
        return tuple(steps) if written is sent or written == sent else ()


def _first_key(value: object, message: str) -> tuple[str | int, str] | None:
    """The key or index in `value` that a message starts with, and what follows it."""
    rest = message.removeprefix(".") if message.startswith(".") else message.removeprefix(": ")
    if isinstance(value, list) and (found := re.match(r"\[([0-9]{1,9})\]", rest)):
        return (int(found[1]), rest[found.end() :]) if int(found[1]) < len(value) else None
    if not isinstance(value, dict):
        return None
    # A key may itself have dots or colons, as m1.small has.
    ends = [at for at, character in enumerate(rest[:1000]) if character in _ENDS_A_KEY]
    return next(((rest[:at], rest[at:]) for at in reversed(ends) if rest[:at] in value), None)
