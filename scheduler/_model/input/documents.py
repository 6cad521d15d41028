"""YAML and JSON as people write them. What cannot be read is a ValueError, with its line."""

import contextlib
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import yaml

from scheduler._model.input.limits import MAX_FILE_BYTES, MAX_FLEET_SIZE, MAX_NESTING
from scheduler._model.input.yaml_reader import AllFound, Check, Steps, YamlReader, plain_scalar

# What YAML does not allow. Its parsers give no line for it.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")


class _Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...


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


def content_of(stream: _Stream) -> bytes:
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
