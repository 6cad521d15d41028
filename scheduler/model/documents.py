"""YAML and JSON as people write them, read and written without YAML's surprises."""

import json
import re
from collections.abc import Hashable
from typing import Any

import yaml

from scheduler.model.specs import to_number

_PLAIN = "!plain"
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class _Loader(yaml.SafeLoader):
    """Keeps `no`, `007`, `1.10` and dates as written, and refuses a repeated key."""

    def resolve(self, kind: type[yaml.Node], value: str, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return "tag:yaml.org,2002:merge" if value == "<<" else _PLAIN
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                if key.tag == _PLAIN:
                    key.tag = self.DEFAULT_SCALAR_TAG
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader`, or another YAML reader, would take for something else."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if isinstance(_plain(text), str) else "'"
        return self.represent_scalar(self.DEFAULT_SCALAR_TAG, text, style)


def _plain(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    # A number only if it reads back the same. Numeric fields take text too.
    if re.fullmatch("0|-?[1-9][0-9]{0,30}", text):
        return int(text)
    number = to_number(text)
    spellings = text, text.replace(".0e", "e")  # YAML writes 1e-05 as 1.0e-05
    return number if number is not None and str(number) in spellings else text


_Loader.add_constructor(_PLAIN, lambda _, node: _plain(node.value))
_Dumper.add_representer(str, _Dumper.represent_text)


def dump_document(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None)


def load_document(content: bytes) -> Any:
    """The value in a YAML or JSON file. Raises ValueError, with the line if there is one."""
    try:
        try:
            return json.loads(content, object_pairs_hook=_unique_keys)
        except ValueError:
            # YAML takes in nearly all of JSON, and has the better errors.
            return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as problem:
        line = f"line {problem.problem_mark.line + 1}: " if problem.problem_mark else ""
        raise ValueError(f"{line}{problem.problem}") from None
    except yaml.YAMLError:
        raise ValueError("is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise ValueError("a key is repeated")
    return mapping
