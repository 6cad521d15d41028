"""Commands that make a call, and show its answer.

JSON and YAML are the answer as it is. CSV and the like have its rows. Only a table is for people,
and leaves out what would be in their way.
"""

import abc
import argparse
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from cliff import lister, show

from scheduler._cli.arguments import positive
from scheduler._cli.base import Command, Json
from scheduler._cli.cells import Line, Words, cell, inline, is_blank

if TYPE_CHECKING:
    from scheduler._client import Client

_LONGEST_BRIEF_CELL = 72


class _Answering(Command):
    #: How a table writes the value of a key, where the plain way reads badly.
    words: ClassVar[Mapping[str, Words]] = {}
    #: The same, for each entry of a list.
    lines: ClassVar[Mapping[str, Line]] = {}
    #: Whether the answer's `warnings` are about this call, and so for standard error.
    warns = True

    @abc.abstractmethod
    def answer(self, client: "Client", args: argparse.Namespace) -> Any: ...

    def remarks(self, answer: Any, args: argparse.Namespace) -> Iterable[str]:
        """More warnings."""
        return ()

    def is_empty(self, answer: Any) -> bool:
        return False

    def _ask(self, args: argparse.Namespace) -> Any:
        with self.client(args) as client:
            self._answer = answer = self.answer(client, args)
            if self.is_empty(answer):
                self.explain_emptiness(client)
        if self.warns and isinstance(answer, dict):
            self.warn(answer.get("warnings", ()))
            answer = {key: value for key, value in answer.items() if key != "warnings"}
        self.warn(self.remarks(answer, args))
        return answer

    def _check_columns(self, asked: Iterable[str], keys: Collection[str], remark: str = "") -> None:
        for column in set(asked) - set(keys):
            self.usage_error(f"no column is named {column!r}: there are {', '.join(keys)}{remark}")

    def _cell(self, key: str, value: object, args: argparse.Namespace) -> object:
        return cell(value, args.formatter, self.words.get(key), self.lines.get(key))

    def _has_dumped_the_answer(self, args: argparse.Namespace) -> bool:
        from scheduler._model.input.documents import dump_document

        if args.columns or getattr(args, "sort_columns", None):
            return False
        if args.formatter == "json":
            print(
                json.dumps(self._answer, indent=None if args.noindent else 2), file=self.app.stdout
            )
        elif args.formatter == "yaml":
            self.app.stdout.write(dump_document(self._answer))
        return args.formatter in ("json", "yaml")


class Lister(lister.Lister, _Answering):
    """Shows a row for each of an answer's entries."""

    keys: Sequence[str]
    #: Those that a table has unless it is long, each on one line. By default it has all, in full.
    brief: Sequence[str] = ()
    #: For a call that takes `after` and `limit`: the key of the last row that `after` is given.
    paged_by: str | None = None
    #: The call's own limit.
    page: int | None = None

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        add = parser.add_argument
        add("--long", action="store_true", help="a table with every column, in full")
        if self.paged_by:
            add("--limit", type=positive, metavar="N", help=f"the default is {self.page or 'all'}")
            add("--after", metavar=self.paged_by.upper(), help="go on from this row")
        return parser

    @property
    def need_sort_by_cliff(self) -> bool:
        """It would sort cells by their text, and not at all beside a null."""
        return False

    def rows(self, answer: Any) -> Iterable[Json]:
        return list(answer)

    def is_empty(self, answer: Any) -> bool:
        return not list(self.rows(answer))

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[Sequence[str], list[list[Any]]]:
        args = parsed_args
        args.sort_columns = [name.lower() for name in args.sort_columns]
        # cliff would find this out only after the call, when a host has been claimed.
        self._check_columns([*args.columns, *args.sort_columns], self.keys)
        rows, keys = list(self.rows(self._ask(args))), self.keys
        if rows and len(rows) == (getattr(args, "limit", None) or self.page):
            after = f": go on with --after {rows[-1][self.paged_by]}" if self.paged_by else ""
            self.warn([f"there may be more{after}"])
        if args.sort_columns:
            rows.sort(
                key=lambda row: [_order(row[key]) for key in args.sort_columns],
                reverse=args.sort_direction == "desc",
            )
        if args.formatter == "table" and not (args.columns or args.long):
            empty = {key for key in keys if rows and all(is_blank(row[key]) for row in rows)}
            shown = {*(self.brief or keys)} - empty | {*args.sort_columns}
            keys = [key for key in keys if key in shown]
            rows = list(map(_briefly, rows)) if self.brief else rows
        return keys, [[self._cell(key, row[key], args) for key in keys] for row in rows]

    def produce_output(
        self, parsed_args: argparse.Namespace, column_names: Sequence[str], data: Any
    ) -> int:
        if self._has_dumped_the_answer(parsed_args):
            return 0
        if not data and parsed_args.formatter == "table" and not parsed_args.print_empty:
            print("There are none.", file=self.app.stderr)
            return 0
        return super().produce_output(parsed_args, column_names, data)


class ShowOne(show.ShowOne, _Answering):
    """Shows a row for each key of an answer."""

    def fields(self, answer: Json, args: argparse.Namespace) -> Json:
        """What a table shows."""
        return answer

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[list[str], list[Any]]:
        args, answer = parsed_args, self._ask(parsed_args)
        self._check_columns(args.columns, answer, ". The call was made all the same")
        if args.formatter == "table" and not args.columns:
            answer = {k: v for k, v in self.fields(answer, args).items() if v not in (None, [], {})}
        return list(answer), [self._cell(key, value, args) for key, value in answer.items()]

    def produce_output(
        self, parsed_args: argparse.Namespace, column_names: Sequence[str], data: Any
    ) -> int:
        if self._has_dumped_the_answer(parsed_args):
            return 0
        return super().produce_output(parsed_args, column_names, data)


class Edit(ShowOne):
    """Changes the policy, and shows its new version."""

    def _ask(self, args: argparse.Namespace) -> Any:
        if not getattr(args, "preview", False):
            self._check_columns(args.columns, ("version", "changed"))
        return super()._ask(args)

    def fields(self, answer: Json, args: argparse.Namespace) -> Json:
        return answer | {"changed": answer["changed"] or "nothing"}


def _order(value: object) -> tuple[int, Any]:
    """Numbers, then text, then what is nested by its values, and null last."""
    if isinstance(value, Mapping | list):
        inner = sorted(value.items()) if isinstance(value, Mapping) else enumerate(value)
        return 2, [(key, _order(one)) for key, one in inner]
    return (3, 0) if value is None else (int(isinstance(value, str)), value)


def _briefly(row: Json) -> Json:
    """With one short line in each cell."""

    def line(value: object) -> object:
        text = inline(value) if isinstance(value, Mapping | list | str) else None
        if text is None:
            return value
        return text if len(text) <= _LONGEST_BRIEF_CELL else f"{text[: _LONGEST_BRIEF_CELL - 3]}..."

    return {key: line(value) for key, value in row.items()}
