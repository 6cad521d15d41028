"""Shows decisions that were made."""

from scheduler._ledger.tables.retention import Limits
from scheduler._model.decision import Attempt, Choices, Decision
from scheduler._model.input.parsing import Cursor, Limit, Name
from scheduler._model.lease import written
from scheduler._model.results import AttemptResult, DecisionResult, DecisionSummary, Headline
from scheduler._service.access import ANYONE
from scheduler._service.call import Call
from scheduler._service.registry import declare
from scheduler._state.times import iso_time, past_moment
from scheduler.errors import InvalidRequest, NotFound

_EARLIER_SHOWN = 10
# Each is read whole, with its request, while other calls wait.
_MOST_LISTED = 2000


@declare(ANYONE, reads=True)
def why(call: Call, id: Name) -> DecisionResult:
    """The last decision for an instance, or the one with a request id."""
    state, project_id = call.state, call.access.visible_project(None)
    with state.history() as session:
        decisions = state.decisions(session)
        found = decisions.about(id, 1 + _EARLIER_SHOWN, project_id)
        choices = decisions.choices_of(found[0]) if found else {}
    if not choices:
        settings = state.settings
        raise NotFound(
            f"no decision is on record for the instance or request {id!r}; of each project, the "
            f"last {settings.max_decisions:,} are kept, for "
            f"{written(settings.decision_retention)} and within "
            f"{Limits.of(settings).decisions.size / 1e6:,g} MB"
        )
    return _view(found, choices, id, call.access.sees_hosts and call.access.allows("explain"))


@declare(ANYONE, reads=True, paged_by="cursor")
def list_decisions(
    call: Call,
    project_id: Name | None = None,
    refused: bool = False,
    since: Name | None = None,
    until: Name | None = None,
    after: Cursor | None = None,
    limit: Limit = 50,
) -> list[DecisionSummary]:
    """Newest first, so those `after` a cursor are older. `why` has more of each."""
    state, project_id = call.state, call.access.visible_project(project_id)
    if limit > _MOST_LISTED:
        raise InvalidRequest(f"limit: must be at most {_MOST_LISTED:,}")
    with state.history() as session:
        first = past_moment(since, state.clock(), "since") if since else None
        last = past_moment(until, state.clock(), "until") if until else None
        if first is not None and last is not None and first > last:
            raise InvalidRequest("since: is later than until")
        found = state.decisions(session).latest(project_id, refused, (first, last), after, limit)
    return [_summary(decision, number) for number, decision in found.items()]


def _summary(decision: Decision, cursor: int) -> DecisionSummary:
    instances = decision.request["instances"]
    flavor = decision.request.get("flavor")
    return {
        **_headline(decision),
        "project_id": decision.project_id,
        "instance_uuid": instances[0]["uuid"],
        "count": decision.request.get("count") or len(instances),
        "flavor": flavor.get("name") if isinstance(flavor, dict) else flavor,
        "aggregate": decision.aggregate,
        "refusal": decision.refusal,
        "cursor": cursor,
    }


def _headline(decision: Decision) -> Headline:
    return {
        "request_id": decision.request_id,
        "call": decision.call,
        "decided_at": iso_time(decision.decided_at),
        "outcome": "refused" if decision.refusal else "placed",
    }


def _view(found: list[Decision], choices: Choices, asked: str, sees_hosts: bool) -> DecisionResult:
    decision, *earlier = found
    uuids = [m["uuid"] for m in decision.request["instances"] if m["uuid"] in choices]
    uuid = asked if asked in choices else uuids[0]
    choice = choices[uuid]
    return {
        **_headline(decision),
        "project_id": decision.project_id,
        "policy_version": decision.policy_version,
        "request": decision.request,
        "cut": list(decision.cut),
        "tried": [_attempt_view(attempt, sees_hosts) for attempt in decision.tried],
        "refusal": decision.refusal,
        "aggregate": decision.aggregate,
        "stack": decision.stack,
        "instance_uuid": uuid,
        "host": choice["host"] if choice else None,
        "funnel": choice["funnel"] if choice else [],
        "ranked": choice["ranked"] if choice and sees_hosts else [],
        "hints": decision.hints,
        "warnings": list(decision.warnings),
        "earlier": list(map(_headline, earlier)),
    }


def _attempt_view(attempt: Attempt, sees_hosts: bool) -> AttemptResult:
    miss = attempt["nearest_miss"]
    return {
        "aggregate": attempt["aggregate"],
        "stack": attempt["stack"],
        "refusal": attempt["refusal"],
        "funnel": attempt["funnel"],
        "nearest_miss": {"relax": miss["relax"]} if miss and not sees_hosts else miss,
    }
