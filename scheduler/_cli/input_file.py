"""A YAML or JSON file that a command was given, and the lines of what a call finds wrong in it."""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scheduler._model.input.limits import MAX_ARGUMENT_SIZE, MAX_FLEET_SIZE
from scheduler.errors import InvalidPolicy, InvalidRequest

_ENDS_A_KEY = ".[: "
#: The keys and indexes that lead to a value.
_Steps = tuple[str | int, ...]


class InputFile:
    """Holds a mapping. `-` is standard input, and None stands for an empty mapping.

    By its `error` it is a request or a fleet. With `within`, it is that entry of a fleet.
    With `is_list`, it holds a list of them.
    """

    def __init__(
        self,
        path: str | None,
        error: type[InvalidPolicy | InvalidRequest],
        within: tuple[str, ...] = (),
        is_list: bool = False,
    ) -> None:
        from scheduler._model.input.documents import content_of, load_document
        from scheduler._model.input.parsing import check_scalar
        from scheduler._model.policy import Fleet
        from scheduler._model.request import Request

        kind: Any = Fleet if error is InvalidPolicy else Request
        kind = list[kind] if is_list else kind

        def check(steps: _Steps, text: str) -> None:
            check_scalar(kind, (*within, *steps), text)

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
        if not isinstance(value, list if is_list else dict):
            wanted = "must hold a list" if is_list else "must hold a mapping"
            raise error(f"{path}: {'is empty' if value is None else wanted}")
        self.value: Any = value

    @contextlib.contextmanager
    def locating_errors(self, root: str = "", sent: object = None) -> Iterator[None]:
        """Add the file and lines to an error. Only its message crosses the bus, so that is read.

        `root` is what the call names the file's value. `sent` is that value as options changed it.
        """
        try:
            yield
        except self._error as problem:
            sent = self.value if sent is None else sent
            parts = str(problem).split("; ")
            places = [_path_to(part, root, self.value, sent) for part in parts]
            is_all_ours = sent == self.value and parts[0].startswith(root)
            if self._path is None or not (any(places) or is_all_ours):
                raise
            raise self._error(self._located([(parts, places)])[0]) from None

    def locate_in_entries(self, root: str, messages: Mapping[int, str]) -> dict[int, str]:
        """The same, for the messages about a list's entries, by index. `root` names any entry."""
        errors = []
        for at, message in messages.items():
            parts, entry = message.split("; "), self.value[at]
            first, *others = (_path_to(part, root, entry, entry) for part in parts)
            # One that names no field still gets the line where its entry starts.
            errors.append((parts, [(at, *first), *(path and (at, *path) for path in others)]))
        return dict(zip(messages, self._located(errors), strict=True))

    def _located(self, errors: list[tuple[list[str], list[_Steps]]]) -> list[str]:
        """Each error's message, from its parts and their places. The file is read only once."""
        from scheduler._model.input.documents import lines_of

        wanted = [place for _, places in errors for place in places if place]
        lines = dict(zip(wanted, lines_of(self._content, wanted), strict=True)) if wanted else {}

        def with_line(part: str, place: _Steps) -> str:
            return f"line {lines[place]}: {part}" if lines.get(place) else part

        return [f"{self._path}: {'; '.join(map(with_line, *error))}" for error in errors]


def _path_to(message: str, root: str, written: Any, sent: Any) -> _Steps:
    """The keys and indexes of the field that a message starts with, if the file gave it."""
    if not message.startswith(root):
        return ()
    rest, steps = message.removeprefix(root), []
    while step := _first_key(sent, rest):
        key, rest = step
        if type(written) is not type(sent) or (isinstance(key, str) and key not in written):
            return ()
        if isinstance(written, list) and written != sent:
            return ()
        steps.append(key)
        written, sent = written[key], sent[key]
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
