"""Replays recent requests under a fleet file that has not been applied.

They are replayed twice, under today's policy and under the new one, from the same start and with
the same ties. So whatever differs is the policy's doing, and not the fleet's drift since.
"""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from scheduler._model.claim import Claim
from scheduler._model.decision import Replay
from scheduler._model.history import differences
from scheduler._model.input.parsing import Limit
from scheduler._model.request import Request
from scheduler._service.access import OPERATOR
from scheduler._service.calls.policy import applying
from scheduler._service.placing.rehearsal import Rehearsal, Snapshot, handed_over
from scheduler._service.policy.advice import advise
from scheduler._service.policy.editing import check, described, host_edits, read_fleet
from scheduler._service.registry import Call, declare
from scheduler._service.views import Json, difference_views
from scheduler.errors import SchedulerError, Unavailable

#: Each instance's host and aggregate, or why the request got none.
Result = dict[str, Json] | SchedulerError


@declare(OPERATOR)
def preview(call: Call, fleet: Any, prune: bool = False, limit: Limit = 500) -> Json:
    replica, given = call.core.replica, read_fleet(call, fleet)
    propose = applying(given, prune)
    check(call, propose)
    with call.core.lock:
        today = Snapshot.of(replica)
        records = described(replica, given)
        edits, countable = host_edits(replica, records), replica.table.countable
        with replica.ledger.session() as session:
            replays = replica.decisions(session).recent("select_destinations", limit)
    # Their room was settled when their leases were made.
    replays = [replay for replay in replays if "lease" not in replay.decision.request]
    policy = today.policy.updated(given, propose(today.policy).dropped)
    for either in (policy, today.policy):
        if answer := handed_over(call, either, "preview", fleet=fleet, prune=prune, limit=limit):
            return dict(answer)

    proposed = replace(today, policy=policy, records=[*today.records, *records])
    results = zip(replays, _replay(today, replays), _replay(proposed, replays), strict=True)
    return {
        "version": today.policy.version,
        "diff": difference_views(differences(today.policy, policy, edits)),
        "warnings": advise(given, today.policy, policy, today.records, countable),
        "replayed": len(replays),
        "changes": [change for result in results for change in _changes(*result)],
    }


def _replay(snapshot: Snapshot, replays: list[Replay]) -> list[Result]:
    """Take the instances out, and place them again in order, each for as long as it stayed."""
    staying = {uuid for replay in replays for uuid, end in replay.ends.items() if end is None}
    rehearsal, results = Rehearsal(snapshot), list[Result]()
    leaving: list[tuple[int, str, Claim]] = []
    with rehearsal.table.without([c for c in snapshot.claims if c.instance_uuid in staying]):
        for number, decision, ends in replays:
            while leaving and leaving[0][0] < number:
                rehearsal.table.change_claims(drop=[heapq.heappop(leaving)[2]])
            # A repeated request is decided only for those of its instances that had no claim.
            members = [one for one in decision.request["instances"] if one["uuid"] in ends]
            request = Request.model_validate(decision.request | {"instances": members})
            try:
                aggregate, placed = rehearsal.place(request, decision.draw)
            except SchedulerError as problem:
                results.append(problem)
                continue
            for claim in rehearsal.keep(placed):
                if (end := ends[claim.instance_uuid]) is not None:
                    heapq.heappush(leaving, (end, claim.id, claim))
            results.append(
                {
                    one.instance.uuid: {
                        "host": one.host,
                        "aggregate": aggregate,
                        "whole": one.whole,
                    }
                    for one in placed
                }
            )
    return results


def _changes(replay: Replay, before: Result, after: Result) -> Iterator[Json]:
    unknown = next((result for result in (after, before) if isinstance(result, Unavailable)), None)
    for uuid in (member["uuid"] for member in replay.decision.request["instances"]):
        if uuid not in replay.ends:
            continue
        old, new = (None if isinstance(r, SchedulerError) else r[uuid] for r in (before, after))
        if unknown:
            outcome = "unknown"
        elif _room(old) == _room(new):
            continue
        else:
            outcome = "refused" if not new else "elsewhere" if old else "placed"
        why = unknown or (None if new else after)
        yield {
            "request_id": replay.decision.request_id,
            "instance_uuid": uuid,
            "outcome": outcome,
            "before": old,
            "after": new,
            "why": why and str(why),
        }


def _room(placed: Json | None) -> tuple[str, bool] | None:
    """The same host through another aggregate is no change to the instance."""
    return (placed["host"], placed["whole"]) if placed else None
