"""The `aggregate` commands."""

import argparse
from typing import TYPE_CHECKING

from scheduler._cli.arguments import given, grouped, names, once_each, pair
from scheduler._cli.base import Json
from scheduler._cli.commands.entries import Create, Named
from scheduler._cli.showing import Edit, Lister, ShowOne

if TYPE_CHECKING:
    from scheduler._client import Client


_CAN_BE_UNSET = ("stack", "accepts", "priority", "backfill")


def _add_aggregate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--stack", metavar="NAME", help="govern its hosts with this stack")
    add("--metadata", type=pair, action="append", metavar="KEY=VALUE", help="repeatable")
    add("--priority", metavar="N", help="among equals, the highest is tried first")
    add("--backfill", metavar="MODE", help="for its queue: off, aggressive or conservative")
    add(
        "--preemption",
        action=argparse.BooleanOptionalAction,
        help="whether a reservation may evict preemptible leases",
    )
    about = "Each takes a glob pattern, and can be repeated. Together they are the whole rule."
    add = parser.add_argument_group("the requests that it accepts", about).add_argument
    add("--accept-project", dest="projects", type=names, action="extend", metavar="PATTERN")
    add("--accept-flavor", dest="flavors", type=names, action="extend", metavar="PATTERN")
    add("--accept-extra-spec", type=pair, action="append", metavar="KEY=PATTERN")


def _aggregate_of(args: argparse.Namespace) -> Json:
    accepts = given(args, ("projects", "flavors"))
    if args.accept_extra_spec:
        accepts["extra_specs"] = grouped(args.accept_extra_spec)
    mappings = {"metadata": once_each(args.metadata, "--metadata"), "accepts": accepts}
    plain = given(args, ("stack", "priority", "backfill", "preemption"))
    return plain | {key: of for key, of in mappings.items() if of}


class CreateAggregate(Create):
    """Create an aggregate. With neither a stack nor --accept options, it is a label."""

    section = "aggregate"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--host",
            dest="hosts",
            type=names,
            action="extend",
            metavar="HOST",
            help="or a glob; repeatable",
        )
        _add_aggregate_arguments(parser)

    def entry(self, args: argparse.Namespace) -> Json:
        return _aggregate_of(args) | given(args, ["hosts"])


class ListAggregates(Lister):
    """List the aggregates."""

    keys = ("name", "stack", "host_count", "accepts", "priority", "metadata")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_aggregates()


class ShowAggregate(Named, ShowOne):
    """Show an aggregate, and the hosts that are in it."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_aggregate(args.name)


class SetAggregate(Named, Edit):
    """Set an aggregate's stack, metadata, queue or what it accepts."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        _add_aggregate_arguments(parser)

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        if not (changes := _aggregate_of(args)):
            self.usage_error("give something to set")
        return client.update_aggregate(args.name, changes)


class UnsetAggregate(Named, Edit):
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


class _OnHosts(Edit):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME")
        parser.add_argument("hosts", nargs="+", metavar="HOST", help="a name or a glob pattern")


class AddHosts(_OnHosts):
    """Add hosts to an aggregate."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.add_aggregate_hosts(args.name, args.hosts)


class RemoveHosts(_OnHosts):
    """Take hosts out of an aggregate. They keep their claims."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.remove_aggregate_hosts(args.name, args.hosts)


class DeleteAggregate(Named, Edit):
    """Delete an aggregate. Its hosts stay, with their claims."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.delete_aggregate(args.name)
