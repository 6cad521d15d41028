"""Shows what a request would get, and claims nothing."""

import itertools

from scheduler._engine.choosing import funnel
from scheduler._engine.choosing.near_misses import nearest_miss
from scheduler._engine.choosing.placing import goes_by_rank, plan
from scheduler._engine.choosing.ranking import Ranking
from scheduler._engine.judging.hints import worst
from scheduler._leases.inside import as_booked
from scheduler._model.input.parsing import Limit
from scheduler._model.request import Request
from scheduler._service.access import OPERATOR
from scheduler._service.core import Core
from scheduler._service.placing.admission import admitted
from scheduler._service.placing.orders import Order, step, walk
from scheduler._service.placing.unread import check_gets_its_devices, without_effect
from scheduler._service.registry import BETWEEN_WORKERS, Call, declare
from scheduler._service.views import Json

_LEADERS = 5


# It names hosts and says what they hold, which is not for tenants.
@declare(OPERATOR, reads=True)
def explain(call: Call, request: Request, limit: Limit | None = None) -> Json:
    return walk(call, admitted(call, request), lambda order: _explain(call, order, limit))


@declare(BETWEEN_WORKERS)
def explain_here(call: Call, request: Request, version: int, limit: Limit | None = None) -> Json:
    return step(call, request, version, lambda order, at: _explain_in(call.core, order, at, limit))


def _explain(call: Call, order: Order, limit: int | None) -> Json:
    tried: list[Json] = []
    for aggregate in order.route.aggregates:
        if call.core.serves(aggregate):
            tried.append(_explain_in(call.core, order, aggregate, limit))
        else:
            tried.append(order.forward(call, aggregate, "explain_here", limit=limit))
        if not tried[-1]["refusal"]:
            break

    fits = {name: count for answer in tried for name, count in answer["fits"].items()}
    if tried and not tried[-1]["refusal"]:
        return tried[-1] | {"fits": fits}
    return (tried[0] if tried else _nowhere()) | {
        "fits": fits,
        "refusal": order.route.refusal({one["aggregate"]: one["refusal"] for one in tried}),
        "nearest_miss": next(filter(None, (answer["nearest_miss"] for answer in tried)), None),
    }


def _explain_in(core: Core, order: Order, aggregate: str, limit: int | None) -> Json:
    with core.lock, order.search(core.replica.book, core.stacks, aggregate, core.draw) as found:
        search, instances = found
        ranking = Ranking(search, instances[0])
        ranked = ranking.survey(limit if limit is None else max(limit, 1))
        rejections = itertools.islice(funnel.rejections(ranking), limit)
        answer = {
            "aggregate": aggregate,
            "stack": search.stack.name,
            "funnel": funnel.stages(ranking),
            "ranked": [{"host": one.host.name, "score": one.score} for one in ranked[:limit]],
            "shares": {one.host.name: ranking.shares(one) for one in ranked[:limit][:_LEADERS]},
            "rejected": {host: {"by": by, "why": why} for host, (by, _), why in rejections},
        }
        if ranked and goes_by_rank(instances):
            refusal = None
            hints = [search.stack.outcomes(search.table, ranked[0].host, instances[0])]
        else:
            planned = as_booked(core.replica.book, search, instances) or plan(search, instances, 0)
            refusal, hints = planned.refusal, [one.hints for one in planned.placements]
        if not refusal:
            check_gets_its_devices(search, aggregate, instances)
        miss = refusal and nearest_miss(search, instances, refusal)
        return answer | {
            "hints": {} if refusal else worst(hints),
            "warnings": without_effect(search, aggregate, instances),
            "fits": {aggregate: len(hints)},
            "refusal": refusal and refusal.text,
            "nearest_miss": miss and {"aggregate": aggregate, **miss},
        }


def _nowhere() -> Json:
    return {
        "aggregate": None,
        "stack": None,
        "funnel": [],
        "ranked": [],
        "shares": {},
        "rejected": {},
        "hints": {},
        "warnings": [],
    }
