"""`status` and `db upgrade`."""

import argparse
import contextlib
from typing import TYPE_CHECKING, ClassVar

from scheduler.cli.base import Command, Json, ShowOne
from scheduler.cli.cells import Line

if TYPE_CHECKING:
    from scheduler.client import Client


def _worker(worker: Json) -> str:
    if not worker["up"]:
        return f"{worker['name']}: silent for {worker['seen_ago']} s"
    serves = ", ".join(worker["aggregates"]) or "nothing"
    lines = [f"{worker['name']}: version {worker['policy_version']}, serves {serves}"]
    return "\n- ".join(lines + worker["problems"])


def _aggregate(aggregate: Json) -> str:
    hosts, workers = aggregate["host_count"], len(aggregate["workers"])
    return (
        f"{aggregate['name']}: stack {aggregate['stack']}, {hosts} host{'s' * (hosts != 1)}, "
        f"{workers} worker{'s' * (workers != 1)}"
    )


class Status(ShowOne):
    """Show which workers serve which aggregates, at which version of the policy."""

    lines: ClassVar[dict[str, Line]] = {"workers": _worker, "aggregates": _aggregate}

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        status = client.status()
        self.warn(f"nobody serves aggregate {name!r}" for name in status["unserved"])
        return status


class UpgradeLedger(Command):
    """Create the ledger's tables, or bring them to this release's format."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from scheduler import config
        from scheduler.ledger.database import Database
        from scheduler.ledger.schema import FORMAT
        from scheduler.ledger.upgrade import upgrade

        url = config.ledger_url(config.load(parsed_args.config_file))
        with contextlib.closing(Database(url, patient=True)) as database:
            before, after = upgrade(database)
        state = "is already at" if before == after else "is now at"
        remark = f", which this release of format {FORMAT} can use" if after > FORMAT else ""
        print(
            f"The ledger at {database.name} {state} format {after}{remark}.", file=self.app.stdout
        )
