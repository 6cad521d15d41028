"""`select` and `explain`."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from scheduler.cli.base import Json, Lister, ShowOne, read_document
from scheduler.errors import InvalidRequest

if TYPE_CHECKING:
    from scheduler.client import Client

_SIZES = ("vcpus", "memory_mb", "root_gb")
_FIELDS = ("count", "aggregate", "project_id", "availability_zone", "ignore_hosts", "force_hosts")


class Select(Lister):
    """Choose hosts for a request, and claim them."""

    keys = ("instance_uuid", "claim_id", "host", "aggregate", "allocations", "alternates")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        _add_request_arguments(parser)

    def rows(self, client: "Client", args: argparse.Namespace) -> Iterable[Json]:
        answer = client.select_destinations(_request(args))
        self.warn(answer["warnings"])
        self.warn(f"the hint {k!r} was {v}" for k, v in answer["hints"].items() if v != "honored")
        return list(answer["selections"])


class Explain(ShowOne):
    """Show where a request would go and why not elsewhere, claiming nothing."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        _add_request_arguments(parser)
        parser.add_argument(
            "--limit", type=int, metavar="N", help="show at most N ranked and N rejected hosts"
        )

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.explain(_request(args), args.limit)


def _add_request_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the request", "Options override the file.").add_argument
    add("file", nargs="?", metavar="FILE", help="a request in YAML or JSON; - for standard input")
    add("--flavor", metavar="NAME", help="a flavor of the fleet file")
    add("--vcpus", metavar="N", help="with the next three, a flavor given in place")
    add("--memory-mb", metavar="N")
    add("--root-gb", metavar="N")
    add("--extra-spec", type=_pair, action="append", metavar="KEY=VALUE", help="as in gpus=1")
    add("--count", metavar="N", help="how many instances")
    add("--instance", action="append", metavar="ID", help="an instance's id; repeatable")
    add("--aggregate", metavar="NAME", help="go only there; the default is the usual route")
    add("--project", dest="project_id", metavar="ID", help="the project that it is for")
    add("--availability-zone", metavar="NAME", help="only hosts with this topology zone")
    add("--hint", type=_pair, action="append", metavar="KEY=VALUE", help="repeat a key for a list")
    add(
        "--ignore-host",
        dest="ignore_hosts",
        action="append",
        metavar="HOST",
        help="not this one; repeatable",
    )
    add(
        "--force-host",
        dest="force_hosts",
        action="append",
        metavar="HOST",
        help="only these; repeatable",
    )


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, not {text!r}")
    if key.endswith(("<", ">", "!")):
        raise argparse.ArgumentTypeError(
            f"an operator goes after KEY=, as in 'gpus=>= 1', unlike {text!r}"
        )
    return key, value


def _request(args: argparse.Namespace) -> Json:
    request = read_document(args.file, InvalidRequest) if args.file else {}
    request |= _given(args, _FIELDS)
    if args.flavor:
        request["flavor"] = args.flavor
    if _given(args, _SIZES) or args.extra_spec:
        flavor = request.get("flavor") or {}
        if not isinstance(flavor, dict):
            raise InvalidRequest("a flavor is given by name, or by --vcpus and the like, not both")
        specs = _merged(flavor.get("extra_specs"), dict(args.extra_spec or ()))
        request["flavor"] = flavor | _given(args, _SIZES) | {"extra_specs": specs}
    if args.instance:
        request["instances"] = [{"uuid": uuid} for uuid in args.instance]
    if args.hint:
        hints = {key: [v for k, v in args.hint if k == key] for key, _ in args.hint}
        given = {key: values if len(values) > 1 else values[0] for key, values in hints.items()}
        request["hints"] = _merged(request.get("hints"), given)
    return request


def _given(args: argparse.Namespace, names: Iterable[str]) -> Json:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _merged(from_file: object, given: Json) -> object:
    """What is no mapping is passed on as it is, to be refused by name."""
    return from_file | given if isinstance(from_file, dict) else from_file or given
