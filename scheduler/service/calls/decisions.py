"""Shows a decision that was made."""

from scheduler.errors import Forbidden, NotFound
from scheduler.model.decision import Attempt, Choices, Decision
from scheduler.model.parsing import Name
from scheduler.service.access import ANY_PROJECT, ANYONE
from scheduler.service.registry import Call, declare
from scheduler.service.times import iso_time
from scheduler.service.views import Json

_EARLIER_SHOWN = 10


@declare(ANYONE)
def why(call: Call, id: Name) -> Json:
    """The last decision for an instance, or the one with a request id."""
    replica, project_id = call.core.replica, None
    if not call.access.allows(ANY_PROJECT) and not (project_id := call.context.project_id):
        raise Forbidden("the caller may act only for its own project, and has none")
    with call.core.lock, replica.ledger.session() as session:
        decisions = replica.decisions(session)
        found = decisions.about(id, 1 + _EARLIER_SHOWN, project_id)
        choices = decisions.choices_of(found[0]) if found else {}
    if not choices:
        settings = replica.settings
        raise NotFound(
            f"no decision is on record for the instance or request {id!r}; the last "
            f"{settings.max_decisions:,} are kept, for {settings.decision_retention:,.0f} s"
        )
    view = _view(found[0], choices, id, sees_hosts=call.access.allows("explain"))
    return view | {"earlier": [_headline(decision) for decision in found[1:]]}


def _headline(decision: Decision) -> Json:
    return {
        "request_id": decision.request_id,
        "call": decision.call,
        "decided_at": iso_time(decision.decided_at),
        "outcome": "refused" if decision.refusal else "placed",
    }


def _view(decision: Decision, choices: Choices, asked: str, sees_hosts: bool) -> Json:
    uuids = [m["uuid"] for m in decision.request["instances"] if m["uuid"] in choices]
    uuid = asked if asked in choices else uuids[0]
    choice = choices[uuid]
    return _headline(decision) | {
        "project_id": decision.project_id,
        "policy_version": decision.policy_version,
        "request": decision.request,
        "tried": [_attempt_view(attempt, sees_hosts) for attempt in decision.tried],
        "refusal": decision.refusal,
        "aggregate": decision.aggregate,
        "stack": decision.stack,
        "instance_uuid": uuid,
        "host": choice and choice["host"],
        "funnel": choice["funnel"] if choice else [],
        "ranked": choice["ranked"] if choice and sees_hosts else [],
        "hints": decision.hints,
        "warnings": list(decision.warnings),
    }


def _attempt_view(attempt: Attempt, sees_hosts: bool) -> Json:
    view = {key: value for key, value in attempt.items() if key not in ("for_hints", "is_doubtful")}
    if (miss := attempt["nearest_miss"]) and not sees_hosts:
        view["nearest_miss"] = {"relax": miss["relax"]}
    return view
