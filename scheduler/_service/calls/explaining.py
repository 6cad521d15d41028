"""The calls that show what a request could get, and claim nothing."""

import itertools
from collections.abc import Iterator
from typing import Any

from scheduler._engine.choosing.routes import check_aggregate
from scheduler._engine.fitting.budget import TOO_HARD, OverBudget
from scheduler._engine.fitting.fitter import Fitter
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins.conditions import within_reach
from scheduler._engine.plugins.hints import OVERRIDES
from scheduler._model.amounts import Allocations
from scheduler._model.input.parsing import Limit, Name, Properties, Text
from scheduler._model.needs import Needs
from scheduler._model.needs_builder import needs_of_query
from scheduler._model.policy import DEFAULT
from scheduler._model.query import parse_query
from scheduler._model.request import Request
from scheduler._model.results import Explanation, HintResult, Json
from scheduler._planners.dry_run import Explaining
from scheduler._planners.router import Router, resolve
from scheduler._service.access import ANYONE, OPERATOR
from scheduler._service.admission import admitted, apply_defaults, check_needs, named_aggregate
from scheduler._service.call import Call
from scheduler._service.registry import BETWEEN_WORKERS, declare
from scheduler._state.views import allocations_view
from scheduler.errors import InvalidRequest

MAX_CANDIDATES = 100_000


# It names hosts and says what they hold, which is not for tenants.
@declare(OPERATOR, reads=True)
def explain(call: Call, request: Request, limit: Limit | None = None) -> Explanation:
    return call.route(Router(lambda: Explaining(admitted(call, request), limit), call.topic))


@declare(BETWEEN_WORKERS)
def explain_here(call: Call, request: Request, step: Json, limit: Limit | None = None) -> Any:
    return call.take_step(Explaining(request, limit), step)


@declare(OPERATOR, reads=True)
def candidates(
    call: Call, query: Text, limit: Limit | None = None
) -> list[dict[str, dict[str, int | float]]]:
    try:
        parsed = parse_query(query)
        needs = needs_of_query(parsed)
    except ValueError as problem:
        raise InvalidRequest(f"query: {problem}") from None
    check_needs(needs, "query")
    most = min(n for n in (limit, parsed.limit, MAX_CANDIDATES + 1) if n is not None)
    try:
        found = call.read(lambda state: list(itertools.islice(_distinct(state.table, needs), most)))
    except OverBudget:
        raise InvalidRequest(f"query: {TOO_HARD}") from None
    if len(found) > MAX_CANDIDATES:
        raise InvalidRequest(f"query: has more than {MAX_CANDIDATES:,} candidates; give a limit")
    return list(map(allocations_view, found))


def _distinct(table: HostTable, needs: Needs) -> Iterator[Allocations]:
    anchors = table.up() & table.enabled() & table.public() & ~table.named(table.unheard)
    for name, amount in needs.totals.items():
        anchors &= within_reach(table, name) >= amount
    fitter = Fitter(table)
    # Pools alone may serve it, and then do so around each of their hosts.
    seen = set()
    for row in table.rows(anchors):
        for way in fitter.candidates(table.hosts[row], needs):
            table.pause()
            key = frozenset((path, *pair) for path, some in way.items() for pair in some.items())
            if key not in seen:
                seen.add(key)
                yield way


@declare(ANYONE, reads=True)
def describe_hints(
    call: Call, aggregate: Name | None = None, request: Request | None = None
) -> list[HintResult]:
    given = request.hints if request else {}
    overrides = {name: value for name, value in given.items() if name in OVERRIDES}
    hints: dict[tuple[str, str], Any] = {}
    for name in _aggregates(call, aggregate or call.topic, request):
        if call.state.serves(name):
            found = hints_here(call, name, overrides)
        else:
            found = call.forward(name, "hints_here", name=name, overrides=overrides)
        for hint in found:
            if call.access.allows(call.access.rule_of_hint(hint["name"])):
                entry = hints.setdefault((hint["name"], hint["plugin"]), hint | {"aggregates": []})
                entry["aggregates"] = sorted({*entry["aggregates"], name})
    return [hints[key] for key in sorted(hints)]


@declare(BETWEEN_WORKERS)
def hints_here(call: Call, name: Name, overrides: Properties) -> list[Json]:
    stack = call.state.stack(name, overrides)
    return [hint.to_json() for hint in stack.hints]


def _aggregates(call: Call, named: str | None, request: Request | None) -> list[str]:
    """The governing aggregates that could be asked."""
    if request:
        request = apply_defaults(call, request)
    if named:
        named = named_aggregate(call, named, call.context.project_id)
    table, policy = call.state.table, call.state.policy
    if named:
        check_aggregate(policy, named)
    if request:
        return resolve(call.state, request, named).route.aggregates
    if named and policy.governs(named):
        return [named]
    others = {n for n, one in policy.private.items() if not call.access.acts_for(one.project_id)}
    known = table.membership.governing - others
    stocked = list(known & table.aggregates_with(table.members(named) if named else None))
    # Before there are any hosts, what can be said without waiting for another worker.
    return stocked or list(filter(call.state.serves, [DEFAULT] if named else known))
