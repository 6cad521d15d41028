"""`explain`, `why` and `decision list`."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from scheduler._cli.base import Json, Lister, ShowOne
from scheduler._cli.cells import Line, inline
from scheduler._cli.requests import add_request_arguments, request_of

if TYPE_CHECKING:
    from scheduler._client import Client


def _stage(stage: Json) -> str:
    if stage["stage"] == "aggregate":
        return f"{stage['left']} in the aggregate"
    dropped = f" (-{stage['dropped']})" if stage["dropped"] else ""
    return f"{stage['left']} left after {stage['stage']}{dropped}"


def _leader(leader: Json) -> str:
    shares = f" ({inline(leader['shares'])})" if leader.get("shares") else ""
    return f"{leader['host']}: {inline(leader['score'])}{shares}"


def _attempt(attempt: Json) -> str:
    lines = [f"aggregate {attempt['aggregate']}, stack {attempt['stack']}"]
    lines += map(_stage, attempt["funnel"])
    if miss := attempt["nearest_miss"]:
        where = f"; {miss['host']}: {miss['why']}" if "host" in miss else ""
        lines.append(f"nearest miss: {miss['relax']}{where}")
    return "\n- ".join(lines)


class Explain(ShowOne):
    """Show where a request would go and why not elsewhere, claiming nothing."""

    hides_empty = True
    lines: ClassVar[dict[str, Line]] = {"funnel": _stage, "ranked": _leader}

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add_request_arguments(parser)
        parser.add_argument(
            "--limit", type=int, metavar="N", help="show at most N ranked and N rejected hosts"
        )

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        with request_of(args) as request:
            return client.explain(request, args.limit)


class Why(ShowOne):
    """Show the decision that was made for an instance, or for a request that was refused."""

    hides_empty = True
    lines: ClassVar[dict[str, Line]] = {
        "funnel": _stage,
        "ranked": _leader,
        "tried": _attempt,
        "earlier": lambda decision: " ".join(decision.values()),
    }

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("id", metavar="ID", help="an instance's id, or a refusal's req-...")

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        return client.why(args.id)


class ListDecisions(Lister):
    """List the last decisions, newest first."""

    keys = (
        "decided_at",
        "request_id",
        "call",
        "project_id",
        "instance_uuid",
        "count",
        "flavor",
        "outcome",
        "aggregate",
        "refusal",
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--project", metavar="ID", help="only this project's")
        parser.add_argument("--refused", action="store_true", help="only refusals")
        parser.add_argument("--limit", type=int, metavar="N", help="the default is 50")

    def rows(self, client: "Client", args: argparse.Namespace) -> Iterable[Json]:
        return client.list_decisions(
            project_id=args.project, refused=args.refused, limit=args.limit
        )
