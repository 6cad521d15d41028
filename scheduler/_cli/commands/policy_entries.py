"""The `aggregate`, `stack` and `flavor` commands, which each act on one entry of the policy."""

import abc
import argparse
from typing import TYPE_CHECKING, ClassVar

from scheduler._cli.arguments import (
    NAMES,
    PAIRS,
    add_flavor_arguments,
    flavor_of,
    given,
    grouped,
    once_each,
)
from scheduler._cli.base import Command, Json
from scheduler._cli.input_file import InputFile
from scheduler._cli.output import Lister, PolicyEdit, ShowOne
from scheduler.errors import InvalidPolicy

if TYPE_CHECKING:
    from scheduler._client import Client

_CAN_BE_UNSET = ("stack", "accepts", "priority", "backfill")


class _EntryCommand(Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME")


class _CreateEntry(_EntryCommand, PolicyEdit):
    kind: ClassVar[str]

    @abc.abstractmethod
    def entry(self, args: argparse.Namespace) -> Json: ...

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--replace", action="store_true", help="replace it whole if it exists")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        section = f"{self.kind}s"
        file = InputFile(getattr(args, "file", None), InvalidPolicy, (section, args.name))
        entry = file.value | self.entry(args)
        with file.locating_errors(f"{section}.{args.name}", entry):
            if args.replace:
                return client.apply({section: {args.name: entry}})
            return dict(getattr(client, f"create_{self.kind}")(args.name, entry))


def _add_aggregate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--stack", metavar="NAME", help="govern its hosts with this stack")
    add("--metadata", metavar="KEY=VALUE", help="repeatable", **PAIRS)
    add("--priority", metavar="N", help="among equals, the highest is tried first")
    add("--backfill", metavar="MODE", help="for its queue: off, aggressive or conservative")
    add(
        "--preemption",
        action=argparse.BooleanOptionalAction,
        help="whether a reservation may evict preemptible leases",
    )
    about = "Each takes a glob pattern, and can be repeated. Together they are the whole rule."
    add = parser.add_argument_group("the requests that it accepts", about).add_argument
    add("--accept-project", dest="projects", metavar="PATTERN", **NAMES)
    add("--accept-flavor", dest="flavors", metavar="PATTERN", **NAMES)
    add("--accept-extra-spec", metavar="KEY=PATTERN", **PAIRS)


def _aggregate_of(args: argparse.Namespace) -> Json:
    accepts = given(args, ("projects", "flavors"))
    if args.accept_extra_spec:
        accepts["extra_specs"] = grouped(args.accept_extra_spec)
    mappings = {"metadata": once_each(args.metadata, "--metadata"), "accepts": accepts}
    plain = given(args, ("stack", "priority", "backfill", "preemption"))
    return plain | {key: of for key, of in mappings.items() if of}


class CreateAggregate(_CreateEntry):
    """Create an aggregate. With neither a stack nor --accept options, it is a label."""

    kind = "aggregate"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--host", dest="hosts", metavar="HOST", help="or a glob; repeatable", **NAMES
        )
        _add_aggregate_arguments(parser)

    def entry(self, args: argparse.Namespace) -> Json:
        return _aggregate_of(args) | given(args, ["hosts"])


class ListAggregates(Lister):
    """List the aggregates."""

    keys = ("name", "stack", "host_count", "accepts", "priority", "metadata")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_aggregates()


class ShowAggregate(_EntryCommand, ShowOne):
    """Show an aggregate, and the hosts that are in it."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_aggregate(args.name)


class SetAggregate(_EntryCommand, PolicyEdit):
    """Set an aggregate's stack, metadata, queue or what it accepts."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        _add_aggregate_arguments(parser)

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        if not (changes := _aggregate_of(args)):
            self.usage_error("give something to set")
        return client.update_aggregate(args.name, changes)


class UnsetAggregate(_EntryCommand, PolicyEdit):
    """Take away what was set on an aggregate."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add = parser.add_argument
        for key in _CAN_BE_UNSET:
            add(f"--{key}", action="store_true")
        add("--metadata", action="append", metavar="KEY", help="repeatable")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        changes: Json = {key: None for key in _CAN_BE_UNSET if getattr(args, key)}
        if args.metadata:
            changes["metadata"] = dict.fromkeys(args.metadata)
        if not changes:
            self.usage_error("give something to unset")
        return client.update_aggregate(args.name, changes)


class _MembershipCommand(PolicyEdit):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME")
        parser.add_argument("hosts", nargs="+", metavar="HOST", help="a name or a glob pattern")


class AddHosts(_MembershipCommand):
    """Add hosts to an aggregate."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.add_aggregate_hosts(args.name, args.hosts)


class RemoveHosts(_MembershipCommand):
    """Take hosts out of an aggregate. They keep their claims."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.remove_aggregate_hosts(args.name, args.hosts)


class DeleteAggregate(_EntryCommand, PolicyEdit):
    """Delete an aggregate. Its hosts stay, with their claims."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.delete_aggregate(args.name)


class CreateStack(_CreateEntry):
    """Create a stack. For a plugin with options, use a file."""

    kind = "stack"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add = parser.add_argument
        add(
            "file",
            nargs="?",
            metavar="FILE",
            help="the stack as in a fleet file; options override it",
        )
        add("--driver", metavar="NAME", help="filter (the default), chance, baremetal or a plugin")
        add("--filter", action="append", metavar="NAME[,NAME...]", help="repeatable")
        add("--weigher", action="append", metavar="NAME[=MULTIPLIER][,...]", help="repeatable")

    def entry(self, args: argparse.Namespace) -> Json:
        stack: Json = {}
        if args.filter:
            stack["filters"] = ",".join(args.filter)
        if args.weigher:
            stack["weighers"] = self._weighers(args.weigher)
        return stack | given(args, ["driver"])

    def _weighers(self, options: list[str]) -> Json:
        from scheduler._model.stacks import pasted

        weighers: Json = {}
        for name, equals, times in (text.partition("=") for o in options for text in pasted(o)):
            if name in weighers:
                self.usage_error(f"--weigher: {name} is given twice")
            weighers[name] = times if equals else {}
        return weighers


class ListStacks(Lister):
    """List the stacks, and the aggregates that use each."""

    keys = ("name", "driver", "filters", "weighers", "aggregates")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_stacks()


class ShowStack(_EntryCommand, ShowOne):
    """Show a stack."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_stack(args.name)


class DeleteStack(_EntryCommand, PolicyEdit):
    """Delete a stack that no aggregate uses."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.delete_stack(args.name)


class CreateFlavor(_CreateEntry):
    """Create a flavor."""

    kind = "flavor"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add_flavor_arguments(parser)

    def entry(self, args: argparse.Namespace) -> Json:
        return flavor_of(args, {})


class ListFlavors(Lister):
    """List the flavors."""

    keys = ("name", "vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "extra_specs")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_flavors()


class ShowFlavor(_EntryCommand, ShowOne):
    """Show a flavor."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_flavor(args.name)


class DeleteFlavor(_EntryCommand, PolicyEdit):
    """Delete a flavor. Instances of it keep their claims."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.delete_flavor(args.name)
