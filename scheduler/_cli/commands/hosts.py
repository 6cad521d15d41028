"""The `host` commands."""

import argparse
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ClassVar

from scheduler._cli.arguments import NAMES, PAIRS, given, grouped, once_each
from scheduler._cli.base import Command, Json
from scheduler._cli.output import Lister, PolicyEdit, ShowOne, duration, inline

if TYPE_CHECKING:
    from scheduler._client import Client

_EXPRESSION = re.compile(r"([^\s<>=!]+)\s*(.*)", re.DOTALL)


def _expression(text: str) -> tuple[str, str]:
    """A capability and its extra spec, from `load<2`, `gpu_arch=fermi` or `flags <in> avx`."""
    found = _EXPRESSION.fullmatch(text.strip())
    if not found or not found[2]:
        raise argparse.ArgumentTypeError(f"must be like 'load<2' or 'gpu_arch=fermi', not {text!r}")
    key, spec = found.groups()
    # After KEY= comes a spec, as for --extra-spec.
    is_pair = spec.startswith("=") and not spec.startswith("==")
    return key, spec[1:].strip() if is_pair else spec


def _at_least(text: str) -> tuple[str, str]:
    found = re.fullmatch(r"(\w+) *>?= *([\d.]+)", text)
    if not found:
        raise argparse.ArgumentTypeError(
            f"must be a class and the least, as in PGPU=2, not {text!r}"
        )
    return found[1], found[2]


class HostConditions(Command):
    """Has options that pick hosts by what they are."""

    def add_conditions(self, parser: argparse.ArgumentParser) -> Callable[..., object]:
        add = parser.add_argument_group("conditions", "Most can be repeated.").add_argument
        add(
            "--capability",
            type=_expression,
            action="append",
            metavar="EXPRESSION",
            help="as in 'load<2', 'gpu_arch=fermi' or 'cpu_info:features <in> avx'",
        )
        add("--trait", default=[], metavar="[!]TRAIT", help="on any provider", **NAMES)
        add("--aggregate", metavar="NAME", help="in this one")
        add("--topology", metavar="LEVEL=NAME", help="as in rack=r7", **PAIRS)
        return add

    def conditions(self, args: argparse.Namespace) -> Json:
        topology = grouped(args.topology)
        if twice := [level for level, some in topology.items() if len(set(some)) > 1]:
            self.usage_error(f"--topology: no host is in more than one {twice[0]}")
        return {
            "capabilities": grouped(args.capability),
            "traits": args.trait,
            "aggregate": args.aggregate,
            "topology": dict(args.topology or ()),
        }


class ListHosts(HostConditions, Lister):
    """List the hosts that meet all of the conditions given, and what is free on each."""

    keys = (
        *("name", "state", "up", "report_age", "aggregates", "topology", "free", "free_now"),
        *("disabled", "faults", "unclaimed"),
    )
    brief = ("name", "state", "report_age", "aggregates", "free", "disabled", "faults")
    formatters: ClassVar = {"report_age": duration}
    paged_by = "name"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = self.add_conditions(parser)
        add("--state", metavar="STATE", help="up, faulty, disabled or down")
        add(
            "--free",
            type=_at_least,
            action="append",
            metavar="CLASS=N",
            help="at least; as in PGPU=2",
        )

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        which = self.conditions(args) | given(args, ("state", "after", "limit"))
        return client.list_hosts(**which, free=once_each(args.free, "--free"))


class _HostCommand(Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", metavar="HOST")


def _inventories(providers: Json) -> list[str]:
    return [
        f"{path} {name}: {inline({k: n for k, n in usage.items() if n or k == 'free'})}"
        for path, inventories in providers.items()
        for name, usage in inventories.items()
    ]


class ShowHost(_HostCommand, ShowOne):
    """Show a host's capabilities and providers."""

    formatters: ClassVar = {"report_age": duration, "providers": _inventories}

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_host(args.name)


class DisableHost(_HostCommand, PolicyEdit):
    """Place nothing new on a host. It keeps its claims."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--reason", required=True, metavar="TEXT", help="for others to read")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.disable_host(args.name, args.reason)


class EnableHost(_HostCommand, PolicyEdit):
    """Let a disabled host, or a new one, take instances."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.enable_host(args.name)


class DrainHost(_HostCommand, Lister):
    """Disable a host, and list its instances with where each would fit. None is moved."""

    keys = ("instance_uuid", "project_id", "fits_on", "aggregate", "refusal")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--reason", metavar="TEXT", help="by default it keeps any that it has")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.drain_host(args.name, args.reason)

    def rows(self, answer: Json) -> Iterable[Json]:
        return list(answer["instances"])


class DeleteHost(_HostCommand, PolicyEdit):
    """Forget a host. Stop its agent first, or it comes back."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--release-claims", action="store_true", help="end its claims, rather than refuse"
        )

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.delete_host(args.name, args.release_claims)
