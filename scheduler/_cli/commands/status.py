"""`status`."""

import argparse
from typing import TYPE_CHECKING, ClassVar

from scheduler._cli.base import Json, ShowOne
from scheduler._cli.cells import Line

if TYPE_CHECKING:
    from scheduler._client import Client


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
