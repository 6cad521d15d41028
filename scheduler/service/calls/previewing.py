"""Replays recent requests under a fleet file that has not been applied.

They are replayed twice, under today's policy and under the new one, from the same start and with
the same ties. So whatever differs is the policy's doing, and not the fleet's drift since.
"""

from dataclasses import replace
from typing import Any

from scheduler.errors import SchedulerError, Unavailable
from scheduler.model.decision import Decision
from scheduler.model.history import differences
from scheduler.model.parsing import Limit
from scheduler.model.request import Request
from scheduler.service.access import OPERATOR
from scheduler.service.advice import advise
from scheduler.service.calls.policy import applying
from scheduler.service.editing import check, described, host_edits, read_fleet
from scheduler.service.registry import Call, declare
from scheduler.service.rehearsal import Rehearsal, Snapshot, handed_over
from scheduler.service.views import Json, difference_views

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
            decisions = replica.decisions(session).recent("select_destinations", limit)
    policy = today.policy.updated(given, propose(today.policy).dropped)
    for either in (policy, today.policy):
        if answer := handed_over(call, either, "preview", fleet=fleet, prune=prune, limit=limit):
            return dict(answer)

    proposed = replace(today, policy=policy, records=[*today.records, *records])
    replays = zip(decisions, _replay(today, decisions), _replay(proposed, decisions), strict=True)
    return {
        "version": today.policy.version,
        "diff": difference_views(differences(today.policy, policy, edits)),
        "warnings": advise(given, today.policy, policy, today.records, countable),
        "replayed": len(decisions),
        "changes": [change for replay in replays for change in _changes(*replay)],
    }


def _replay(snapshot: Snapshot, decisions: list[Decision]) -> list[Result]:
    """Take the instances out, and place them again in order. Only those that still run stay."""
    last_placed = {uuid: one for one in decisions if not one.refusal for uuid in _instances(one)}
    running = [claim for claim in snapshot.claims if claim.instance_uuid in last_placed]
    stays = {claim.instance_uuid: last_placed[claim.instance_uuid] for claim in running}
    rehearsal, results = Rehearsal(snapshot), list[Result]()
    with rehearsal.table.without(running):
        for decision in decisions:
            try:
                request = Request.model_validate(decision.request)
                aggregate, placed = rehearsal.place(request, decision.draw)
            except SchedulerError as problem:
                results.append(problem)
                continue
            rehearsal.keep(one for one in placed if stays.get(one.instance.uuid) is decision)
            results.append(
                {p.instance.uuid: {"host": p.host, "aggregate": aggregate} for p in placed}
            )
    return results


def _changes(decision: Decision, before: Result, after: Result) -> list[Json]:
    problems = [result for result in (after, before) if isinstance(result, SchedulerError)]
    unknown = [problem for problem in problems if isinstance(problem, Unavailable)]
    changes = []
    for uuid in _instances(decision):
        old, new = (None if isinstance(r, SchedulerError) else r[uuid] for r in (before, after))
        if unknown:
            outcome = "unknown"
        elif (old and old["host"]) == (new and new["host"]):
            continue
        else:
            outcome = "refused" if not new else "elsewhere" if old else "placed"
        why = unknown[0] if unknown else None if new else after
        changes.append(
            {
                "request_id": decision.request_id,
                "instance_uuid": uuid,
                "outcome": outcome,
                "before": old,
                "after": new,
                "why": why and str(why),
            }
        )
    return changes


def _instances(decision: Decision) -> list[str]:
    return [member["uuid"] for member in decision.request["instances"]]
