"""`confirm`, `release` and `claim list`."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from scheduler._cli.base import Json, Lister, ShowOne

if TYPE_CHECKING:
    from scheduler._client import Client


class OnAClaim(ShowOne):
    claim_id_help = "act on this claim, and no later one"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("instance", metavar="INSTANCE", help="the instance's id")
        parser.add_argument("--claim-id", metavar="ID", help=self.claim_id_help)


class Confirm(OnAClaim):
    """Make an instance's claim permanent."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.confirm(args.instance, args.claim_id)


class Release(OnAClaim):
    """End an instance's claim."""

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.release(args.instance, args.claim_id)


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
        "allocations",
        "lease_id",
        "ends_at",
        "overstays",
        "move",
        "orphan",
        "vanished",
        "fault",
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--host", help="only those on this host")
        parser.add_argument("--project", metavar="ID", help="only this project's")
        parser.add_argument(
            "--orphans", action="store_true", help="only those that their node keeps leaving out"
        )

    def rows(self, client: "Client", args: argparse.Namespace) -> Iterable[Json]:
        return client.list_claims(args.host, project_id=args.project, orphans=args.orphans)
