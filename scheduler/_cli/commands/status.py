"""`status`."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from scheduler._cli.base import Json
from scheduler._cli.cells import Line, duration, inline
from scheduler._cli.showing import ShowOne

if TYPE_CHECKING:
    from scheduler._client import Client


def _worker(worker: Json) -> str:
    if not worker["up"]:
        return f"{worker['name']}: silent for {duration(worker['seen_ago'])}"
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
    """Show how the hosts stand, and which workers serve which aggregates."""

    lines: ClassVar[dict[str, Line]] = {"workers": _worker, "aggregates": _aggregate}
    words: ClassVar = {"hosts": inline}

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.status()

    def is_empty(self, answer: Json) -> bool:
        return not any(answer["hosts"].values())

    def remarks(self, answer: Json, args: argparse.Namespace) -> Iterable[str]:
        return [f"nobody serves aggregate {name!r}" for name in answer["unserved"]]
