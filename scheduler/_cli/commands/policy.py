"""`apply`, `export` and the `policy` commands."""

import argparse
import json
from collections import Counter
from typing import ClassVar

from scheduler._cli.arguments import positive
from scheduler._cli.base import Argument, Command, Flag, Json
from scheduler._cli.input_file import InputFile
from scheduler._cli.output import Lister, PolicyEdit, each, inline
from scheduler.errors import InvalidPolicy

_IF_VERSION = Argument("--if-version", "N", "refuse if the policy has changed since N", type=int)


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


class Apply(PolicyEdit, name="apply"):
    """Create or replace the stacks, aggregates, flavors and hosts of a fleet file."""

    arguments = (
        Argument("file", "FILE", "YAML or JSON; - for standard input"),
        Flag("--prune", "remove all other stacks, aggregates and flavors"),
        Flag("--preview", "change nothing; replay recent requests under it"),
        Argument("--limit", "N", "with --preview, the last N requests, not 500", type=int),
        _IF_VERSION,
    )
    formatters: ClassVar = {"diff": each(_difference), "changes": each(_change)}

    def answer(self, args: argparse.Namespace) -> Json:
        if args.limit is not None and not args.preview:
            self.usage_error("--limit goes with --preview")
        if args.if_version is not None and args.preview:
            self.usage_error("--if-version is for applying, not for --preview")
        fleet = InputFile(args.file, InvalidPolicy)
        with fleet.locating_errors():
            if args.preview:
                return self.client.preview(fleet.value, args.prune, limit=args.limit)
            return self.client.apply(fleet.value, args.prune, if_version=args.if_version)

    def fields(self, answer: Json, args: argparse.Namespace) -> Json:
        if not args.preview:
            return super().fields(answer, args)
        outcomes = Counter(change["outcome"] for change in answer["changes"])
        return answer | {"diff": answer["diff"] or "nothing", "in all": dict(outcomes)}


class Export(Command, name="export"):
    """Print the policy and the declared hosts, as a file that apply reads."""

    arguments = (Argument("-f --format", choices=["yaml", "json"], default="yaml"),)

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from scheduler._model.input.documents import dump_document

        with self.connect(parsed_args) as client:
            # Read first, so that after an edit in between, --if-version refuses the file.
            newest = client.list_policy_versions(limit=1)
            version = newest[0]["version"] if newest else 0
            fleet = client.export()
            if not any(fleet.values()):
                self.warn_if_unconfigured(client)
        if parsed_args.format == "json":
            print(json.dumps(fleet, indent=2), file=self.app.stdout)
        else:
            self.app.stdout.write(f"# Version {version} of the policy\n{dump_document(fleet)}")


class History(Lister, name="policy history"):
    """List the policy's versions, newest first, with who made each and when."""

    call = "list_policy_versions"
    arguments = (Argument("--limit", "N", "only the last N", type=positive),)
    keys = ("version", "applied_at", "author", "summary")


class Diff(Lister, name="policy diff"):
    """Show how two versions of the policy differ. With none given, show the last change."""

    call = "diff_policy"
    arguments = (
        Argument("old", "OLD", nargs="?", type=int),
        Argument("new", "NEW", "by default the newest", nargs="?", type=int),
    )
    keys = ("path", "before", "after")


class Rollback(PolicyEdit, name="policy rollback"):
    """Make a new version with an old one's stacks, aggregates and flavors."""

    call = "rollback_policy"
    arguments = (Argument("version", "VERSION", type=int), _IF_VERSION)
