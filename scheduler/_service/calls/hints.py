"""Lists the hints that a caller can use."""

from scheduler._engine.choosing.routing import check_aggregate
from scheduler._engine.judging.hints import OVERRIDES
from scheduler._model.input.parsing import Name, Properties
from scheduler._model.policy import DEFAULT
from scheduler._model.request import Request
from scheduler._service.access import ANYONE
from scheduler._service.naming import named_aggregate
from scheduler._service.placing.orders import Order, as_meant
from scheduler._service.registry import BETWEEN_WORKERS, Call, declare
from scheduler._service.views import Json


@declare(ANYONE, reads=True)
def describe_hints(
    call: Call, aggregate: Name | None = None, request: Request | None = None
) -> list[Json]:
    given = request.hints if request else {}
    overrides = {name: value for name, value in given.items() if name in OVERRIDES}
    hints: dict[tuple[str, str], Json] = {}
    for name in _aggregates(call, aggregate or call.topic, request):
        if call.core.serves(name):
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
    with call.core.lock:
        stack = call.core.stacks.serving(call.core.replica.policy, name, overrides)
    return [hint.to_json() for hint in stack.hints]


def _aggregates(call: Call, named: str | None, request: Request | None) -> list[str]:
    """The governing aggregates that could be asked."""
    if request:
        request = as_meant(call, request)
    if named:
        named = named_aggregate(call, named, call.context.project_id)
    with call.core.lock:
        table, policy = call.core.replica.table, call.core.replica.policy
        if named:
            check_aggregate(policy, named)
        if request:
            return Order.of(table, request, named).route.aggregates
        if named and policy.governs(named):
            return [named]
        wanted = table.members(named) if named else True
        others = {
            n for n, one in policy.private.items() if not call.access.acts_for(one.project_id)
        }
        known = policy.governing - others
        stocked = [name for name in known if (table.destinations(name) & wanted).any()]
    # Before there are any hosts, what can be said without waiting for another worker.
    return stocked or list(filter(call.core.serves, [DEFAULT] if named else known))
