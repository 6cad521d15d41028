"""`explain`, `why` and `decision list`."""

import argparse
from typing import TYPE_CHECKING, ClassVar

from scheduler._cli.arguments import given
from scheduler._cli.base import Json
from scheduler._cli.cells import Line, inline
from scheduler._cli.requests import add_request_arguments, request_of
from scheduler._cli.showing import Lister, ShowOne

if TYPE_CHECKING:
    from scheduler._client import Client


_HOSTS_SHOWN = 10


def _funnel(stages: list[Json]) -> list[str]:
    """Without the stages that dropped no host."""
    return [
        f"{stage['left']} in the aggregate"
        if stage["stage"] == "aggregate"
        else f"{stage['dropped']} dropped ({stage['stage']}), {stage['left']} left"
        for stage in stages
        if stage["dropped"] or stage["stage"] == "aggregate"
    ]


def _leader(leader: Json) -> str:
    shares = f" ({inline(leader['shares'])})" if leader.get("shares") else ""
    return f"{leader['host']}: {inline(leader['score'])}{shares}"


def _attempt(attempt: Json) -> str:
    lines = [f"aggregate {attempt['aggregate']}, stack {attempt['stack']}"]
    lines += _funnel(attempt["funnel"])
    if miss := attempt["nearest_miss"]:
        where = f"; {miss['host']}: {miss['why']}" if "host" in miss else ""
        lines.append(f"nearest miss: {miss['relax']}{where}")
    return "\n- ".join(lines)


def _counted(request: Json) -> Json:
    """The ids of many instances say little."""
    if not request["instances"][1:]:
        return request
    rest = {key: value for key, value in request.items() if key != "instances"}
    return {"count": len(request["instances"])} | rest


class Explain(ShowOne):
    """Show where a request would go and why not elsewhere, claiming nothing."""

    lines: ClassVar[dict[str, Line]] = {"ranked": _leader}
    words: ClassVar = {"funnel": _funnel}

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add_request_arguments(parser)
        parser.add_argument(
            "--limit",
            type=int,
            metavar="N",
            help=f"at most N ranked and N rejected hosts; in a table, {_HOSTS_SHOWN} by default",
        )

    def answer(self, client: "Client", args: argparse.Namespace) -> Json:
        with request_of(args) as request:
            is_cut = args.limit is None and args.formatter == "table"
            return client.explain(request, _HOSTS_SHOWN if is_cut else args.limit)


class Why(ShowOne):
    """Show the decision that was made for an instance, or for a request that was refused."""

    lines: ClassVar[dict[str, Line]] = {
        "ranked": _leader,
        "tried": _attempt,
        "earlier": lambda decision: " ".join(decision.values()),
    }
    words: ClassVar = {"request": _counted, "funnel": _funnel}
    warns = False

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
        "cursor",
    )
    brief = ("decided_at", "request_id", "project_id", "count", "flavor", "aggregate", "refusal")
    paged_by, page = "cursor", 50

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--project", metavar="ID", help="only this project's")
        parser.add_argument("--refused", action="store_true", help="only refusals")
        for edge in ("--since", "--until"):
            parser.add_argument(edge, metavar="TIME", help="how long ago, like 1d; or ISO 8601")

    def answer(self, client: "Client", args: argparse.Namespace) -> list[Json]:
        which = given(args, ("refused", "since", "until", "after", "limit"))
        return client.list_decisions(project_id=args.project, **which)
