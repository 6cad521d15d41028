"""`select`, `confirm`, `release`, `claim list` and the `move` commands."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from scheduler._cli.arguments import add_request_arguments, request_of
from scheduler._cli.base import Json
from scheduler._cli.output import Lister, ShowOne, totals

if TYPE_CHECKING:
    from scheduler._client import Client


class _ClaimCommand(ShowOne):
    claim_id_help = "act on this claim, and no later one"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("instance", metavar="INSTANCE", help="the instance's id")
        parser.add_argument("--claim-id", metavar="ID", help=self.claim_id_help)


class Confirm(_ClaimCommand):
    """Make an instance's claim permanent."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.confirm(args.instance, args.claim_id)


class Release(_ClaimCommand):
    """End an instance's claim."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.release(args.instance, args.claim_id)

    def extra_warnings(self, answer: Json, args: argparse.Namespace) -> Iterable[str]:
        return [] if answer["released"] else [f"instance {args.instance!r} had no such claim"]


class ListClaims(Lister):
    """List the claims that hold capacity."""

    keys = (
        "instance_uuid",
        "claim_id",
        "host",
        "aggregate",
        "state",
        "claimed_at",
        "expires_at",
        "project_id",
        "amounts",
        "allocations",
        "lease_id",
        "ends_at",
        "overstays",
        "move",
        "orphan",
        "vanished",
        "fault",
    )
    brief = (
        *("instance_uuid", "host", "state", "project_id", "amounts", "lease_id"),
        *("overstays", "move", "orphan", "vanished", "fault"),
    )
    paged_by = "claim_id"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--host", metavar="HOST", help="only those on this host")
        parser.add_argument("--instance", metavar="ID", help="only this instance's")
        parser.add_argument("--project", metavar="ID", help="only this project's")
        parser.add_argument(
            "--orphans", action="store_true", help="only those that their node keeps leaving out"
        )
        parser.add_argument("--faulty", action="store_true", help="only those on a failed device")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        return client.list_claims(
            args.host,
            instance_uuid=args.instance,
            project_id=args.project,
            orphans=args.orphans,
            faulty=args.faulty,
            after=args.after,
            limit=args.limit,
        )

    def rows(self, answer: list[Json]) -> Iterable[Json]:
        return [claim | {"amounts": totals(claim["allocations"])} for claim in answer]


class Select(Lister):
    """Choose hosts for a request, and claim them."""

    keys = ("instance_uuid", "claim_id", "host", "aggregate", "allocations", "alternates")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add_request_arguments(parser)

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        with request_of(args) as request:
            return client.select_destinations(request)

    def rows(self, answer: Json) -> Iterable[Json]:
        return list(answer["selections"])

    def extra_warnings(self, answer: Json, args: argparse.Namespace) -> Iterable[str]:
        return _missed_hints(answer)


class BeginMove(ShowOne):
    """Claim a destination to resize or migrate an instance to. Options say what changes."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("instance", metavar="INSTANCE", help="the instance's id")
        add_request_arguments(parser, for_a_move=True)

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        with request_of(args, for_a_move=True) as request:
            return client.begin_move(args.instance, request)

    def extra_warnings(self, answer: Json, args: argparse.Namespace) -> Iterable[str]:
        return _missed_hints(answer)


class _MoveCommand(_ClaimCommand):
    claim_id_help = "only the move to this destination"


class ConfirmMove(_MoveCommand):
    """Finish a move, and free its source."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.confirm_move(args.instance, args.claim_id)


class RevertMove(_MoveCommand):
    """Call off a move, and free its destination."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.revert_move(args.instance, args.claim_id)


def _missed_hints(answer: Json) -> list[str]:
    fates = answer["hints"].items()
    return [f"the hint {name!r} was {fate}" for name, fate in fates if fate != "honored"]
