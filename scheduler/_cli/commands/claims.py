"""`select`, `confirm`, `release`, `claim list` and the `move` commands."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from scheduler._cli.arguments import OF_PROJECT, request_arguments, request_of
from scheduler._cli.base import Argument, Flag, Json
from scheduler._cli.output import Lister, ShowOne, totals

if TYPE_CHECKING:
    from scheduler._client import Client


_INSTANCE = Argument("instance_uuid", "INSTANCE", "the instance's id")
_CLAIM_ID = Argument("--claim-id", "ID", "act on this claim, and no later one")
_DESTINATION_ID = Argument("--claim-id", "ID", "only the move to this destination")


class Confirm(ShowOne, name="confirm"):
    """Make an instance's claim permanent."""

    call = "confirm"
    arguments = (_INSTANCE, _CLAIM_ID)


class Release(ShowOne, name="release"):
    """End an instance's claim."""

    call = "release"
    arguments = (_INSTANCE, _CLAIM_ID)

    def extra_warnings(self, answer: Json, args: argparse.Namespace) -> Iterable[str]:
        return [] if answer["released"] else [f"instance {args.instance_uuid!r} had no such claim"]


class ListClaims(Lister, name="claim list"):
    """List the claims that hold capacity."""

    call = "list_claims"
    arguments = (
        Argument("--host", "HOST", "only those on this host"),
        Argument("--instance", "ID", "only this instance's", dest="instance_uuid"),
        OF_PROJECT,
        Flag("--orphans", "only those that their node keeps leaving out"),
        Flag("--faulty", "only those on a failed device"),
    )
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

    def rows(self, answer: list[Json]) -> Iterable[Json]:
        return [claim | {"amounts": totals(claim["allocations"])} for claim in answer]


class Select(Lister, name="select"):
    """Choose hosts for a request, and claim them."""

    arguments = request_arguments()
    keys = ("instance_uuid", "claim_id", "host", "aggregate", "allocations", "alternates")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        with request_of(args) as request:
            return client.select_destinations(request)

    def rows(self, answer: Json) -> Iterable[Json]:
        return list(answer["selections"])

    def extra_warnings(self, answer: Json, args: argparse.Namespace) -> Iterable[str]:
        return _missed_hints(answer)


class BeginMove(ShowOne, name="move begin"):
    """Claim a destination to resize or migrate an instance to. Options say what changes."""

    arguments = (
        _INSTANCE,
        *request_arguments(without=("--count", "--instance", "--project", "--lease")),
    )

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        with request_of(args, for_a_move=True) as request:
            return client.begin_move(args.instance_uuid, request)

    def extra_warnings(self, answer: Json, args: argparse.Namespace) -> Iterable[str]:
        return _missed_hints(answer)


class ConfirmMove(ShowOne, name="move confirm"):
    """Finish a move, and free its source."""

    call = "confirm_move"
    arguments = (_INSTANCE, _DESTINATION_ID)


class RevertMove(ShowOne, name="move revert"):
    """Call off a move, and free its destination."""

    call = "revert_move"
    arguments = (_INSTANCE, _DESTINATION_ID)


def _missed_hints(answer: Json) -> list[str]:
    fates = answer["hints"].items()
    return [f"the hint {name!r} was {fate}" for name, fate in fates if fate != "honored"]
