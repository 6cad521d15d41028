"""`apply`, `export` and the `policy` commands."""

import argparse
import json
from collections import Counter
from typing import TYPE_CHECKING, ClassVar

from scheduler._cli.arguments import positive
from scheduler._cli.base import Command, Json
from scheduler._cli.input_file import InputFile
from scheduler._cli.output import Lister, PolicyEdit, inline
from scheduler.errors import InvalidPolicy

if TYPE_CHECKING:
    from scheduler._client import Client


def _add_if_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--if-version", type=int, metavar="N", help="refuse if the policy has changed since N"
    )


def _difference(difference: Json) -> str:
    before, after = (
        "(none)" if difference[side] is None else inline(difference[side], nested=True)
        for side in ("before", "after")
    )
    return f"{difference['path']}: {before} -> {after}"


def _change(change: Json) -> str:
    if change["outcome"] == "unknown":
        return f"{change['instance_uuid']}: not replayed: {change['why']}"
    why = f": {change['why']}" if change["why"] else ""
    before, after = _host_or_refusal(change["before"]), _host_or_refusal(change["after"])
    return f"{change['instance_uuid']}: {before} -> {after}{why}"


def _host_or_refusal(placed: Json | None) -> str:
    return f"{'all of ' * placed['whole']}{placed['host']}" if placed else "refused"


class Apply(PolicyEdit):
    """Create or replace the stacks, aggregates, flavors and hosts of a fleet file."""

    entry_formatters: ClassVar = {"diff": _difference, "changes": _change}

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("file", metavar="FILE", help="YAML or JSON; - for standard input")
        add("--prune", action="store_true", help="remove all other stacks, aggregates and flavors")
        add(
            "--preview", action="store_true", help="change nothing; replay recent requests under it"
        )
        add("--limit", type=int, metavar="N", help="with --preview, the last N requests, not 500")
        _add_if_version(parser)

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        if args.limit is not None and not args.preview:
            self.usage_error("--limit goes with --preview")
        if args.if_version is not None and args.preview:
            self.usage_error("--if-version is for applying, not for --preview")
        fleet = InputFile(args.file, InvalidPolicy)
        with fleet.locating_errors():
            if args.preview:
                return client.preview(fleet.value, args.prune, limit=args.limit)
            return client.apply(fleet.value, args.prune, if_version=args.if_version)

    def fields(self, answer: Json, args: argparse.Namespace) -> Json:
        if not args.preview:
            return super().fields(answer, args)
        outcomes = Counter(change["outcome"] for change in answer["changes"])
        return answer | {"diff": answer["diff"] or "nothing", "in all": dict(outcomes)}


class Export(Command):
    """Print the policy and the declared hosts, as a file that apply reads."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-f", "--format", choices=["yaml", "json"], default="yaml")

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from scheduler._model.input.documents import dump_document

        with self.client(parsed_args) as client:
            # Read first, so that after an edit in between, --if-version refuses the file.
            version = max(
                (entry["version"] for entry in client.list_policy_versions(limit=1)), default=0
            )
            fleet = client.export()
            if not any(fleet.values()):
                self.warn_if_unconfigured(client)
        if parsed_args.format == "json":
            print(json.dumps(fleet, indent=2), file=self.app.stdout)
        else:
            self.app.stdout.write(f"# Version {version} of the policy\n{dump_document(fleet)}")


class History(Lister):
    """List the policy's versions, newest first, with who made each and when."""

    keys = ("version", "applied_at", "author", "summary")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--limit", type=positive, metavar="N", help="only the last N")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_policy_versions(limit=args.limit)


class Diff(Lister):
    """Show how two versions of the policy differ. With none given, show the last change."""

    keys = ("path", "before", "after")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("old", nargs="?", type=int, metavar="OLD")
        parser.add_argument("new", nargs="?", type=int, metavar="NEW", help="by default the newest")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.diff_policy(args.old, args.new)


class Rollback(PolicyEdit):
    """Make a new version with an old one's stacks, aggregates and flavors."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("to", type=int, metavar="VERSION")
        _add_if_version(parser)

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.rollback_policy(args.to, if_version=args.if_version)
