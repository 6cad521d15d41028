"""The kinds of option that several commands have."""

import argparse
from collections.abc import Iterable

from scheduler._cli.base import Json
from scheduler.errors import InvalidRequest


def pair(text: str) -> tuple[str, str]:
    """The type of a `KEY=VALUE` option."""
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, not {text!r}")
    if key.endswith(("<", ">", "!")):
        raise argparse.ArgumentTypeError(
            f"an operator goes after KEY=, as in 'gpus=>= 1', unlike {text!r}"
        )
    return key, value


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def grouped(pairs: Iterable[tuple[str, str]] | None) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key, value in pairs or ():
        groups.setdefault(key, []).append(value)
    return groups


def given(args: argparse.Namespace, options: Iterable[str]) -> Json:
    return {name: getattr(args, name) for name in options if getattr(args, name) is not None}


def once_each(pairs: Iterable[tuple[str, str]] | None, option: str) -> Json:
    """The pairs of a repeatable option, none of which may silently replace another."""
    groups = grouped(pairs)
    if twice := [key for key, values in groups.items() if len(set(values)) > 1]:
        raise InvalidRequest(f"{option}: {twice[0]} is given twice")
    return {key: values[0] for key, values in groups.items()}


def names(text: str) -> list[str]:
    """The type of a repeatable option that may also list its values with commas."""
    from scheduler._model.input.parsing import split_at_commas

    return split_at_commas(text) or [text]
