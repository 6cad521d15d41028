"""The options that several commands share, and the request or flavor that they describe."""

import argparse
import contextlib
from collections.abc import Iterable, Iterator

from scheduler._cli.base import Json
from scheduler._cli.input_file import InputFile
from scheduler.errors import InvalidRequest

_SIZES = ("vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap")
_GROUP_OPTIONS = ("group_name", "group_policy", "group_level", "group_max_per_domain")
_FIELDS = (
    "query",
    "count",
    "aggregate",
    "project_id",
    "availability_zone",
    "strict_hints",
    "ignore_hosts",
    "force_hosts",
    "lease",
)


def _pair(text: str) -> tuple[str, str]:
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


def _names(text: str) -> list[str]:
    """The type of a repeatable option that may also list its values with commas."""
    from scheduler._model.input.parsing import split_at_commas

    return split_at_commas(text) or [text]


#: What `add_argument` needs for a repeatable option of each kind.
PAIRS: Json = {"type": _pair, "action": "append"}
NAMES: Json = {"type": _names, "action": "extend"}


def add_flavor_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the flavor's amounts and specs").add_argument
    add("--vcpus", metavar="N")
    add("--memory-mb", metavar="N")
    add("--root-gb", metavar="N")
    add("--ephemeral-gb", metavar="N")
    add("--swap-mb", dest="swap", metavar="N")
    add("--extra-spec", metavar="KEY=VALUE", help="as in gpus=1", **PAIRS)


def add_request_arguments(
    parser: argparse.ArgumentParser, for_a_move: bool = False, for_a_lease: bool = False
) -> None:
    add = parser.add_argument_group("the request", "Options override the file.").add_argument
    add("file", nargs="?", metavar="FILE", help="a request in YAML or JSON; - for standard input")
    add("--flavor", metavar="NAME", help="a flavor of the fleet file, in place of amounts")
    add("--query", metavar="QUERY", help="the amounts, as in 'resources=VCPU:2,PGPU:1'")
    if for_a_move:
        parser.set_defaults(count=None, instances=None, project_id=None)
    else:
        add("--count", metavar="N", help="how many instances")
        add("--instance", dest="instances", action="append", metavar="ID", help="repeatable")
        add("--project", dest="project_id", metavar="ID", help="the project that it is for")
    if for_a_move or for_a_lease:
        parser.set_defaults(lease=None)
    else:
        add("--lease", metavar="ID", help="start inside this lease; alone, all of its instances")
    add("--aggregate", metavar="NAME", help="go only there; the default is the usual route")
    add("--availability-zone", metavar="NAME", help="only hosts with this topology zone")
    add("--image", metavar="ID", help="the image that it is to run")
    add("--image-property", metavar="KEY=VALUE", help="repeatable", **PAIRS)
    add("--hint", metavar="KEY=VALUE", help="repeat a key for a list", **PAIRS)
    add(
        "--strict-hints",
        action="store_true",
        default=None,
        help="fail rather than ignore or miss a hint",
    )
    add(
        "--ignore-host",
        dest="ignore_hosts",
        metavar="HOST",
        help="not this one; repeatable",
        **NAMES,
    )
    add("--force-host", dest="force_hosts", metavar="HOST", help="only these; repeatable", **NAMES)
    add = parser.add_argument_group("its server group").add_argument
    add("--group", dest="group_name", metavar="NAME")
    add(
        "--group-policy",
        metavar="POLICY",
        help="affinity, anti-affinity, soft-affinity, soft-anti-affinity or same-rack",
    )
    add("--group-level", metavar="LEVEL", help="a topology level, such as rack; host by default")
    add(
        "--group-max-per-domain", dest="group_max_per_domain", metavar="N", help="for anti-affinity"
    )
    add_flavor_arguments(parser)


def flavor_of(args: argparse.Namespace, from_file: Json) -> Json:
    specs = _merged(from_file.get("extra_specs"), once_each(args.extra_spec, "--extra-spec"))
    return from_file | given(args, _SIZES) | {"extra_specs": specs}


@contextlib.contextmanager
def request_of(args: argparse.Namespace, for_a_move: bool = False) -> Iterator[Json]:
    """Make the call inside it, and an error about the file gets its line."""
    file = InputFile(args.file, InvalidRequest)
    request = _with_options(file.value, args, for_a_move)
    with file.locating_errors("request", request):
        yield request


def _with_options(from_file: Json, args: argparse.Namespace, for_a_move: bool) -> Json:
    request = from_file | given(args, _FIELDS)
    if args.flavor:
        request["flavor"] = args.flavor
    if given(args, _SIZES) or args.extra_spec:
        flavor = request.get("flavor") or {}
        if not isinstance(flavor, dict):
            raise InvalidRequest("a flavor is given by name, or by --vcpus and the like, not both")
        # For a move, these options say only what changes.
        request["resize" if for_a_move and not flavor else "flavor"] = flavor_of(args, flavor)
    if args.instances:
        request["instances"] = [{"uuid": uuid} for uuid in args.instances]
    if group := given(args, _GROUP_OPTIONS):
        keys = {name.removeprefix("group_"): value for name, value in group.items()}
        request["group"] = _merged(request.get("group"), keys)
    if args.image or args.image_property:
        image = request.get("image")
        changes: Json = {"id": args.image} if args.image else {}
        properties = image.get("properties") if isinstance(image, dict) else None
        changes["properties"] = _merged(
            properties, once_each(args.image_property, "--image-property")
        )
        request["image"] = _merged(image, changes)
    if args.hint:
        hints = {
            key: some if len(some) > 1 else some[0] for key, some in grouped(args.hint).items()
        }
        request["hints"] = _merged(request.get("hints"), hints)
    return request


def _merged(from_file: object, options: Json) -> object:
    """What is no mapping is passed on as it is, to be refused by name."""
    return from_file | options if isinstance(from_file, dict) else from_file or options
