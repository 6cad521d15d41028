"""The `lease` commands."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from scheduler._cli.arguments import add_request_arguments, request_of
from scheduler._cli.base import Json
from scheduler._cli.output import Lister, ShowOne, duration, inline, totals

if TYPE_CHECKING:
    from scheduler._client import Client

START_HELP = "now (the default), best-effort, +90m, or like 2030-01-31T09:00Z"
DURATION_HELP = "seconds, or like 90m, 2h or 1d12h"


def _selection(selection: Json) -> str:
    amounts = inline(totals(selection["allocations"]))
    return f"{selection['instance_uuid']} on {selection['host']}: {amounts}"


class _LeaseOutput(ShowOne):
    entry_formatters: ClassVar = {"selections": _selection}
    formatters: ClassVar = {"duration": duration, "owed": lambda owed: owed and duration(owed)}


class _LeaseCommand(_LeaseOutput):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("id", metavar="ID")


class CreateLease(_LeaseOutput):
    """Hold room for a request: now, from a later time, or when its turn in the queue comes."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument_group("the lease").add_argument
        add("--start", default="now", metavar="TIME", help=START_HELP)
        add("--duration", required=True, help=DURATION_HELP)
        add("--preemptible", action="store_true", help="a reservation may evict it")
        add("--priority", default=0, metavar="N", help="in the queue, the highest goes first")
        add("--id", metavar="ID", help="a name for it, which also makes the command safe to repeat")
        add_request_arguments(parser, for_a_lease=True)

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        terms = args.start, args.duration, args.preemptible
        with request_of(args) as request:
            return client.create_lease(request, *terms, priority=args.priority, id=args.id)


class ShowLease(_LeaseCommand):
    """Show a lease, its room and its instances."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.get_lease(args.id)


class ExtendLease(_LeaseCommand):
    """Make a lease last longer."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--duration", required=True, help=f"to add: {DURATION_HELP}")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.extend_lease(args.id, args.duration)


class EndLease(_LeaseCommand):
    """End a lease now. Its instances overstay until they are released."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.end_lease(args.id)


class CancelLease(_LeaseCommand):
    """Withdraw a lease that is reserved or queued."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.cancel_lease(args.id)


class ListLeases(Lister):
    """List the leases that are queued, reserved, active or overstayed."""

    keys = (
        "id",
        "state",
        "position",
        "start",
        "end",
        "count",
        "priority",
        "preemptible",
        "project_id",
        "aggregate",
        "at_risk",
        "overstaying",
    )
    paged_by = "id"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--state",
            metavar="STATE",
            help="only queued, reserved, active, ended or cancelled ones",
        )
        add("--project", metavar="ID", help="only this project's")
        add("--aggregate", metavar="NAME", help="only those in this aggregate")
        add("--finished", metavar="N", help="also the last N that ended or were cancelled")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_leases(
            state=args.state,
            project_id=args.project,
            aggregate=args.aggregate,
            finished=args.finished,
            after=args.after,
            limit=args.limit,
        )

    def rows(self, answer: list[Json]) -> Iterable[Json]:
        for lease in answer:
            yield lease | {
                "count": lease["request"].get("count") or len(lease["request"]["instances"])
            }


class ListEvents(Lister):
    """List what has befallen leases, oldest first."""

    keys = ("cursor", "at", "type", "lease_id", "reason", "id")
    brief = keys[:-1]
    paged_by, page = "cursor", 1000

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("lease", nargs="?", metavar="ID", help="only this lease's")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_lease_events(after=args.after, limit=args.limit, lease_id=args.lease)

    def rows(self, answer: list[Json]) -> Iterable[Json]:
        return [event | {"lease_id": event["lease"]["id"]} for event in answer]
