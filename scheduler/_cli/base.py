"""What commands have in common: `--config-file`, a client, files, and one-line usage errors."""

import abc
import argparse
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from cliff import command, lister, show

from scheduler._cli.cells import Line, as_text, cell
from scheduler._cli.text import printable
from scheduler.errors import InvalidRequest

if TYPE_CHECKING:
    from scheduler._client import Client

Json = dict[str, Any]


class Command(command.Command):
    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--config-file",
            action="append",
            metavar="PATH",
            help="repeatable; by default scheduler.conf in ~/.scheduler, ~, /etc/scheduler or /etc",
        )
        self.add_arguments(parser)
        parser.set_defaults(fit_width=True)

        def one_line(message: str) -> NoReturn:
            parser.exit(2, f"{prog_name}: {printable(message)}; see --help\n")

        parser.error = self.usage_error = one_line  # type: ignore[method-assign]
        return parser

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        pass

    def client(self, args: argparse.Namespace) -> "Client":
        from scheduler._client import Client

        return Client(config_file=args.config_file)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            print(f"warning: {printable(warning)}", file=self.app.stderr)


class Table(Command, lister.Lister):
    def produce_output(
        self, parsed_args: argparse.Namespace, column_names: Sequence[str], data: Iterable[Any]
    ) -> int:
        rows = [[as_text(value, parsed_args.formatter) for value in row] for row in data]
        return super().produce_output(parsed_args, column_names, rows)


class Lister(Table):
    """Shows some keys of each row that a call returns."""

    keys: Sequence[str]

    @abc.abstractmethod
    def rows(self, client: "Client", args: argparse.Namespace) -> Iterable[Json]: ...

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[Sequence[str], list[list[Any]]]:
        # cliff would find this out only after the call, when a host has been claimed.
        for column in set(parsed_args.columns) - set(self.keys):
            self.usage_error(f"no column is named {column!r}: there are {', '.join(self.keys)}")
        with self.client(parsed_args) as client:
            rows = self.rows(client, parsed_args)
        return self.keys, [[cell(row[key]) for key in self.keys] for row in rows]


class ShowOne(Command, show.ShowOne):
    """Shows every key of what a call returns."""

    #: How a table writes each entry of the list under a key, where the plain way reads badly.
    lines: ClassVar[Mapping[str, Line]] = {}
    #: Whether a table leaves out the keys that hold nothing.
    hides_empty = False

    @abc.abstractmethod
    def answer(self, client: "Client", args: argparse.Namespace) -> Json: ...

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[list[str], list[Any]]:
        with self.client(parsed_args) as client:
            answer = self.answer(client, parsed_args)
        if self.hides_empty and parsed_args.formatter == "table" and not parsed_args.columns:
            answer = {key: value for key, value in answer.items() if value not in (None, [], {})}
        return list(answer), [cell(value, self.lines.get(key)) for key, value in answer.items()]

    def produce_output(
        self, parsed_args: argparse.Namespace, column_names: Sequence[str], data: Iterable[Any]
    ) -> int:
        values = [as_text(value, parsed_args.formatter) for value in data]
        return super().produce_output(parsed_args, column_names, values)


class Edit(ShowOne):
    """Changes the policy, and shows its new version."""

    @abc.abstractmethod
    def edit(self, client: "Client", args: argparse.Namespace) -> Json: ...

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        answer = self.edit(client, args)
        self.warn(answer.pop("warnings"))
        return answer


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
