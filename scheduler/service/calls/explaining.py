"""Shows what a request would get, and claims nothing."""

import itertools
from typing import Annotated

from pydantic import Field

from scheduler.engine.placing import plan
from scheduler.engine.ranking import Ranking
from scheduler.model.parsing import NotBoolean
from scheduler.model.request import Request
from scheduler.service.core import Core
from scheduler.service.orders import Order, as_meant, unread_specs, walk
from scheduler.service.registry import Call, declare
from scheduler.service.views import Json

Limit = Annotated[int, Field(ge=0, lt=2**31), NotBoolean]


# It names hosts and says what they hold, which is not for tenants.
@declare(operators_only=True)
def explain(call: Call, request: Request, limit: Limit | None = None) -> Json:
    return walk(call, as_meant(call, request), lambda order: _explain(call, order, limit))


def _explain(call: Call, order: Order, limit: int | None) -> Json:
    tried: list[Json] = []
    for aggregate in order.route.aggregates:
        if call.core.serves(aggregate):
            with call.core.lock:
                tried.append(_explain_in(call.core, order, aggregate, limit))
        else:
            request = order.request.to_json()
            tried.append(call.forward(aggregate, "explain", request=request, limit=limit))
        if not tried[-1]["refusal"]:
            break

    fits = {name: count for answer in tried for name, count in answer["fits"].items()}
    if tried and not tried[-1]["refusal"]:
        return tried[-1] | {"fits": fits}
    nowhere: Json = {"aggregate": None, "ranked": [], "rejected": {}, "warnings": []}
    refusal = "; ".join(answer["refusal"] for answer in tried) or order.route.dead_end
    return (tried[0] if tried else nowhere) | {"fits": fits, "refusal": refusal}


def _explain_in(core: Core, order: Order, aggregate: str, limit: int | None) -> Json:
    order.check_policy(core.replica)
    table = core.replica.table
    stack = core.stacks.serving(table.policy, aggregate)
    scope = order.route.scope(table, aggregate)
    ranking = Ranking(table, stack, scope, order.instances[0])
    best = itertools.islice(ranking.best(), limit)
    ranked = [{"host": host.name, "score": score} for host, score in best]
    rejections = itertools.islice(ranking.rejections(), limit)
    rejected = {host: {"by": by, "why": why} for host, by, why in rejections}
    chosen = plan(table, stack, scope, order.instances, alternates=0)
    return {
        "aggregate": aggregate,
        "ranked": ranked,
        "rejected": rejected,
        "warnings": unread_specs(table, stack, aggregate, order.instances),
        "fits": {aggregate: len(chosen.placements)},
        "refusal": chosen.refusal and f"aggregate {aggregate!r}: {chosen.refusal}",
    }
