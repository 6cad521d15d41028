"""What commands have in common: `--config-file`, a client, files, and one-line usage errors."""

import abc
import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from cliff import columns, command, lister, show

from scheduler.errors import SchedulerError

if TYPE_CHECKING:
    from scheduler.client import Client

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
            parser.exit(2, f"{prog_name}: {message}; see --help\n")

        parser.error = self.usage_error = one_line  # type: ignore[method-assign]
        return parser

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        pass

    def client(self, args: argparse.Namespace) -> "Client":
        from scheduler.client import Client

        return Client(config_file=args.config_file)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            print(f"warning: {warning}", file=self.app.stderr)


class Lister(Command, lister.Lister):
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
        return self.keys, [[_cell(row[key]) for key in self.keys] for row in rows]


class ShowOne(Command, show.ShowOne):
    """Shows every key of what a call returns."""

    @abc.abstractmethod
    def answer(self, client: "Client", args: argparse.Namespace) -> Json: ...

    def take_action(self, parsed_args: argparse.Namespace) -> tuple[list[str], list[Any]]:
        with self.client(parsed_args) as client:
            answer = self.answer(client, parsed_args)
        return list(answer), [_cell(value) for value in answer.values()]


def read_document(path: str, error: Callable[[str], SchedulerError]) -> Json:
    """The mapping in a YAML or JSON file, or on standard input for `-`."""
    from scheduler.model.documents import load_document

    try:
        document = load_document(
            sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        )
    except OSError as problem:
        raise error(f"{path}: {problem.strerror}") from None
    except ValueError as problem:
        raise error(f"{path}: {problem}") from None
    if not isinstance(document, dict):
        raise error(f"{path}: {'is empty' if document is None else 'must hold a mapping'}")
    return document


class _Nested(columns.FormattableColumn[Any]):
    """Itself for `-f json`, and a line for each entry in a table."""

    def human_readable(self) -> str:
        value = self.machine_readable()
        if isinstance(value, Mapping):
            return "\n".join(f"{key}: {_inline(entry)}" for key, entry in value.items())
        if isinstance(value, list):
            return "\n".join(map(_inline, value))
        return ""


def _cell(value: object) -> object:
    return _Nested(value) if value is None or isinstance(value, Mapping | list) else value


def _inline(value: object, nested: bool = False) -> str:
    if isinstance(value, Mapping):
        if set(value) == {"host"}:
            return str(value["host"])
        text = " ".join(f"{key}={_inline(entry, True)}" for key, entry in value.items())
    elif isinstance(value, list):
        text = ", ".join(_inline(entry, True) for entry in value)
    else:
        return f"{value:.4g}" if isinstance(value, float) and abs(value) < 1000 else str(value)
    return f"({text})" if nested else text
