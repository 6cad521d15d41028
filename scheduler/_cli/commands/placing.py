"""`select`, and the commands of a move."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from scheduler._cli.base import Json
from scheduler._cli.commands.claims import OnAClaim
from scheduler._cli.requests import add_request_arguments, request_of
from scheduler._cli.showing import Lister, ShowOne

if TYPE_CHECKING:
    from scheduler._client import Client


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

    def remarks(self, answer: Json, args: argparse.Namespace) -> Iterable[str]:
        return _missed_hints(answer)


class BeginMove(ShowOne):
    """Claim a destination to resize or migrate an instance to. Options say what changes."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("instance", metavar="INSTANCE", help="the instance's id")
        add_request_arguments(parser, for_a_move=True)

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        with request_of(args, for_a_move=True) as request:
            return client.begin_move(args.instance, request)

    def remarks(self, answer: Json, args: argparse.Namespace) -> Iterable[str]:
        return _missed_hints(answer)


class _OnAMove(OnAClaim):
    claim_id_help = "only the move to this destination"


class ConfirmMove(_OnAMove):
    """Finish a move, and free its source."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.confirm_move(args.instance, args.claim_id)


class RevertMove(_OnAMove):
    """Call off a move, and free its destination."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.revert_move(args.instance, args.claim_id)


def _missed_hints(answer: Json) -> list[str]:
    fates = answer["hints"].items()
    return [f"the hint {name!r} was {fate}" for name, fate in fates if fate != "honored"]
