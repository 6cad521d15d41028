"""YAML and JSON as people write them. What cannot be read is a ValueError, with its line.

PyYAML's own builder reads `no` as false and `007` as 7, drops a repeated key, and expands aliases
without limit.
"""

import contextlib
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence, Sized
from typing import IO, Any, NoReturn

import yaml

from scheduler._model.input.limits import (
    MAX_ENTRIES,
    MAX_FILE_BYTES,
    MAX_FLEET_SIZE,
    MAX_NESTING,
    TOO_LONG,
    path_of,
    too_large,
)
from scheduler._model.specs import to_number

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_TEXT_TAG = "tag:yaml.org,2002:str"
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

#: The keys and indexes that lead to a value.
Steps = tuple[str | int, ...]
#: Judges a value that is blank or a bare decimal, by raising ValueError.
Check = Callable[[Steps, str], None]
# What YAML does not allow. Its parsers give no line for it.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")


class AllFound(Exception):
    """Every line that was wanted is known, so the rest of the file need not be read."""


def plain_scalar(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    # A number only if it reads back the same. Numeric fields take text too.
    if re.fullmatch("0|-?[1-9][0-9]{0,30}", text):
        return int(text)
    number = to_number(text)
    spellings = text, text.replace(".0e", "e")  # YAML writes 1e-05 as 1.0e-05
    return number if number is not None and str(number) in spellings else text


class YamlReader:
    """Raises yaml.YAMLError."""

    def __init__(
        self, text: str, limit: int, wanted: Sequence[Steps] = (), check: Check | None = None
    ) -> None:
        self._check = check
        self._unfound = set(filter(None, wanted))
        self._events = yaml.parse(text, _PARSER)
        self._limit, self._size = limit, 0
        #: Each anchor's value, and its size with its own aliases written out.
        self._anchors: dict[str, tuple[Any, int]] = {}
        #: The line of each of `wanted`, and of what leads to it. 0 if an alias brought it in.
        self.lines = {steps[:length]: 0 for steps in wanted for length in range(len(steps) + 1)}

    def read(self) -> Any:
        documents: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), ())
                documents += [] if value is None else [value]
                if documents[1:]:
                    _refuse(event, "a second document starts here, and a file may hold only one")
        return documents[0] if documents else None

    def _value(self, event: Any, steps: Steps, is_key: bool = False) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                _refuse(event, f"no anchor &{event.anchor} ends above; put text with * in quotes")
            value, size = self._anchors[event.anchor]
            self._grow(event, size)
            return value
        if event.tag not in (None, _TEXT_TAG):
            _refuse(event, f"the tag {event.tag[:40]!r} is not read; put text with ! in quotes")
        before = self._size
        self._grow(event, 1 + len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            is_text = is_key or event.tag or event.style
            value = event.value if is_text else plain_scalar(event.value)
            if steps and not is_text and (not event.value or "." in event.value):
                self._check_scalar(event, steps)
        elif len(steps) >= MAX_NESTING:
            _refuse(event, f"is nested more than {MAX_NESTING} deep")
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._list(steps)
        else:
            value = self._mapping(steps)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value

    def _list(self, steps: Steps) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._value(event, self._noted(event, (*steps, len(items)))))
            _check_length(event, steps, items)
        return items

    def _mapping(self, steps: Steps) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merge: Any = None
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            is_nested = isinstance(event, yaml.CollectionStartEvent)
            if is_nested or not isinstance(key := self._value(event, steps, is_key=True), str):
                _refuse(event, "a key must be text")
            if key in own:
                _refuse(event, f"the key {key[:80]!r} is repeated")
            own[key] = self._value(next(self._events), self._noted(event, (*steps, key)))
            _check_length(event, steps, own)
            if key == "<<" and not getattr(event, "style", None):
                merge = event
        return _merged(merge, own) if merge else own

    def _noted(self, event: Any, steps: Steps) -> Steps:
        if steps in self.lines:
            self.lines[steps] = event.start_mark.line + 1
            self._unfound.discard(steps)
            if not self._unfound:
                raise AllFound
        return steps

    def _check_scalar(self, event: Any, steps: Steps) -> None:
        own = tuple(step for step in steps if step != "<<")
        try:
            if self._check and own:
                self._check(own, event.value)
        except ValueError as problem:
            _refuse(event, f"{path_of(own)}: {problem}")

    def _grow(self, event: Any, size: int) -> None:
        self._size += size
        if self._size > self._limit:
            _refuse(event, f"up to here, with any aliases written out, it {too_large(self._limit)}")


def _check_length(event: Any, steps: Steps, entries: Sized) -> None:
    """No call would take it, and the rest of it could take a minute to read."""
    if len(entries) > MAX_ENTRIES:
        _refuse(event, f"{path_of(steps) or 'the file'}: {TOO_LONG}")


def _merged(event: Any, own: dict[str, Any]) -> dict[str, Any]:
    """A mapping's own keys win, and then those of the first that `<<` names."""
    named, merged = own.pop("<<"), {}
    for other in reversed(named) if isinstance(named, list) else [named]:
        if not isinstance(other, dict):
            _refuse(event, "<< takes a mapping, or a list of them")
        merged.update(other)
    return merged | own


def _refuse(event: Any, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `YamlReader`, or another reader, would take for something else."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if isinstance(plain_scalar(text), str) else "'"
        return self.represent_scalar(self.DEFAULT_SCALAR_TAG, text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_document(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None)


def content_of(stream: IO[bytes] | io.BufferedIOBase) -> bytes:
    content = stream.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"is larger than {MAX_FILE_BYTES:,} bytes")
    return content


def decoded(content: bytes) -> str:
    """Without its byte-order mark, and with every line ending in a line feed alone."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as problem:
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise ValueError(f"line {line}: is not text in UTF-8 or UTF-16") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def load_json(text: str | bytes) -> Any:
    """Unlike `json.loads`, it refuses a repeated key."""
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise ValueError(f"is nested more than {MAX_NESTING} deep") from None


def load_document(content: bytes, limit: int = MAX_FLEET_SIZE, check: Check | None = None) -> Any:
    """The value in a YAML or JSON file. Aliases may make it no larger than `limit`."""
    text = decoded(content)
    with contextlib.suppress(ValueError):
        return load_json(text)
    # YAML takes in nearly all of JSON, and has the better errors.
    if found := _CONTROL.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(f"line {line}: has the control character {found[0]!r}")
    try:
        return YamlReader(text, limit, check=check).read()
    except yaml.MarkedYAMLError as problem:
        raise ValueError(_described(problem, text)) from None


def lines_of(content: bytes, places: Sequence[Steps]) -> list[int]:
    """The line of each place in a document, or of the nearest above it that has one, or else 0."""
    text = decoded(content)
    reader = YamlReader(text, MAX_FLEET_SIZE, places)
    # A little of JSON is not YAML.
    with contextlib.suppress(AllFound, yaml.YAMLError):
        reader.read()
    return [max(reader.lines[steps[:n]] for n in range(len(steps) + 1)) for steps in places]


def _described(problem: yaml.MarkedYAMLError, text: str) -> str:
    mark, began = problem.problem_mark, problem.context_mark
    assert mark, "every error of a parser has a place"
    cause = problem.problem
    if began and began.line != mark.line:
        cause = f"{cause}, {problem.context} from line {began.line + 1}"
    # libyaml's words for the two commonest slips do not name them.
    line = "".join(itertools.islice(io.StringIO(text), mark.line, mark.line + 1))
    if line.lstrip(" ").startswith("\t") and not text.lstrip().startswith("{"):
        cause = "is indented with a tab, and YAML takes only spaces"
    elif "alias" in (problem.context or ""):
        cause = "put text that starts with * in quotes"
    elif "tag" in (problem.context or ""):
        cause = "put text that starts with ! in quotes"
    return f"line {mark.line + 1}: {cause}"


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:80]!r} is repeated")
    return mapping
