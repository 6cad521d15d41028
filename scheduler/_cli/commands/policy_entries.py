"""The `aggregate`, `stack` and `flavor` commands, which each act on one entry of the policy."""

import abc
import argparse
from typing import ClassVar

from scheduler._cli.arguments import FLAVOR, NAMES, PAIRS, flavor_of, given, grouped, once_each
from scheduler._cli.base import Argument, Flag, Group, Json
from scheduler._cli.input_file import InputFile
from scheduler._cli.output import Lister, PolicyEdit, ShowOne
from scheduler.errors import InvalidPolicy

_CAN_BE_UNSET = ("stack", "accepts", "priority", "backfill")
_NAME = Argument("name", "NAME")
_REPLACE = Flag("--replace", "replace it whole if it exists")
_HOSTS = Argument("hosts", "HOST", "a name or a glob pattern", nargs="+")
_AGGREGATE = (
    Argument("--stack", "NAME", "govern its hosts with this stack"),
    Argument("--metadata", "KEY=VALUE", "repeatable", **PAIRS),
    Argument("--priority", "N", "among equals, the highest is tried first"),
    Argument("--backfill", "MODE", "for its queue: off, aggressive or conservative"),
    Argument(
        "--preemption",
        help="whether a reservation may evict preemptible leases",
        action=argparse.BooleanOptionalAction,
    ),
    Group(
        "the requests that it accepts",
        Argument("--accept-project", "PATTERN", dest="projects", **NAMES),
        Argument("--accept-flavor", "PATTERN", dest="flavors", **NAMES),
        Argument("--accept-extra-spec", "KEY=PATTERN", **PAIRS),
        about="Each takes a glob pattern, and can be repeated. Together they are the whole rule.",
    ),
)


class _CreateEntry(PolicyEdit):
    kind: ClassVar[str]

    @abc.abstractmethod
    def entry(self, args: argparse.Namespace) -> Json: ...

    def answer(self, args: argparse.Namespace) -> Json:
        section = f"{self.kind}s"
        file = InputFile(getattr(args, "file", None), InvalidPolicy, (section, args.name))
        entry = file.value | self.entry(args)
        with file.locating_errors(f"{section}.{args.name}", entry):
            if args.replace:
                return self.client.apply({section: {args.name: entry}})
            return dict(getattr(self.client, f"create_{self.kind}")(args.name, entry))


def _aggregate_of(args: argparse.Namespace) -> Json:
    accepts = given(args, ("projects", "flavors"))
    if args.accept_extra_spec:
        accepts["extra_specs"] = grouped(args.accept_extra_spec)
    mappings = {"metadata": once_each(args.metadata, "--metadata"), "accepts": accepts}
    plain = given(args, ("stack", "priority", "backfill", "preemption"))
    return plain | {key: of for key, of in mappings.items() if of}


class CreateAggregate(_CreateEntry, name="aggregate create"):
    """Create an aggregate. With neither a stack nor --accept options, it is a label."""

    arguments = (
        _NAME,
        _REPLACE,
        Argument("--host", "HOST", "or a glob; repeatable", dest="hosts", **NAMES),
        *_AGGREGATE,
    )
    kind = "aggregate"

    def entry(self, args: argparse.Namespace) -> Json:
        return _aggregate_of(args) | given(args, ["hosts"])


class ListAggregates(Lister, name="aggregate list"):
    """List the aggregates."""

    call = "list_aggregates"
    keys = ("name", "stack", "host_count", "accepts", "priority", "metadata")


class ShowAggregate(ShowOne, name="aggregate show"):
    """Show an aggregate, and the hosts that are in it."""

    call = "get_aggregate"
    arguments = (_NAME,)


class SetAggregate(PolicyEdit, name="aggregate set"):
    """Set an aggregate's stack, metadata, queue or what it accepts."""

    arguments = (_NAME, *_AGGREGATE)

    def answer(self, args: argparse.Namespace) -> Json:
        if not (changes := _aggregate_of(args)):
            self.usage_error("give something to set")
        return self.client.update_aggregate(args.name, changes)


class UnsetAggregate(PolicyEdit, name="aggregate unset"):
    """Take away what was set on an aggregate."""

    arguments = (
        _NAME,
        *(Flag(f"--{key}") for key in _CAN_BE_UNSET),
        Argument("--metadata", "KEY", "repeatable", action="append"),
    )

    def answer(self, args: argparse.Namespace) -> Json:
        changes: Json = {key: None for key in _CAN_BE_UNSET if getattr(args, key)}
        if args.metadata:
            changes["metadata"] = dict.fromkeys(args.metadata)
        if not changes:
            self.usage_error("give something to unset")
        return self.client.update_aggregate(args.name, changes)


class AddHosts(PolicyEdit, name="aggregate add host"):
    """Add hosts to an aggregate."""

    call = "add_aggregate_hosts"
    arguments = (_NAME, _HOSTS)


class RemoveHosts(PolicyEdit, name="aggregate remove host"):
    """Take hosts out of an aggregate. They keep their claims."""

    call = "remove_aggregate_hosts"
    arguments = (_NAME, _HOSTS)


class DeleteAggregate(PolicyEdit, name="aggregate delete"):
    """Delete an aggregate. Its hosts stay, with their claims."""

    call = "delete_aggregate"
    arguments = (_NAME,)


class CreateStack(_CreateEntry, name="stack create"):
    """Create a stack. For a plugin with options, use a file."""

    arguments = (
        _NAME,
        _REPLACE,
        Argument("file", "FILE", "the stack as in a fleet file; options override it", nargs="?"),
        Argument("--driver", "NAME", "filter (the default), chance, baremetal or a plugin"),
        Argument("--filter", "NAME[,NAME...]", "repeatable", action="append"),
        Argument("--weigher", "NAME[=MULTIPLIER][,...]", "repeatable", action="append"),
    )
    kind = "stack"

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


class ListStacks(Lister, name="stack list"):
    """List the stacks, and the aggregates that use each."""

    call = "list_stacks"
    keys = ("name", "driver", "filters", "weighers", "aggregates")


class ShowStack(ShowOne, name="stack show"):
    """Show a stack."""

    call = "get_stack"
    arguments = (_NAME,)


class DeleteStack(PolicyEdit, name="stack delete"):
    """Delete a stack that no aggregate uses."""

    call = "delete_stack"
    arguments = (_NAME,)


class CreateFlavor(_CreateEntry, name="flavor create"):
    """Create a flavor."""

    arguments = (_NAME, _REPLACE, FLAVOR)
    kind = "flavor"

    def entry(self, args: argparse.Namespace) -> Json:
        return flavor_of(args, {})


class ListFlavors(Lister, name="flavor list"):
    """List the flavors."""

    call = "list_flavors"
    keys = ("name", "vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "extra_specs")


class ShowFlavor(ShowOne, name="flavor show"):
    """Show a flavor."""

    call = "get_flavor"
    arguments = (_NAME,)


class DeleteFlavor(PolicyEdit, name="flavor delete"):
    """Delete a flavor. Instances of it keep their claims."""

    call = "delete_flavor"
    arguments = (_NAME,)
