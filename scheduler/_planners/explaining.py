"""Shows what a request would get, and claims nothing."""

import itertools
from dataclasses import dataclass
from typing import Any

from scheduler._engine.choosing import funnel
from scheduler._engine.choosing.placer import goes_by_rank, nearest_miss, plan
from scheduler._engine.choosing.ranking import Ranking
from scheduler._engine.plugins.hints import worst
from scheduler._leases.instances import as_booked
from scheduler._model.request import Request
from scheduler._model.results import Explanation
from scheduler._planners.router import Refused, ResolvedRequest, Step, Task
from scheduler._planners.unused_specs import unused_spec_warnings
from scheduler._state.proposal import Proposal
from scheduler._state.state import State

_LEADERS = 5


@dataclass
class Explaining(Task[Explanation]):
    method = "explain_here"

    request: Request
    limit: int | None

    def arguments(self) -> dict[str, Any]:
        return {"limit": self.limit}

    def abridged(self, tried: list[Refused]) -> list[Refused]:
        return [{"fits": one["fits"]} for one in tried[-1:]]

    def attempt(self, state: State, step: Step) -> Proposal[Explanation] | Refused:
        (search, instances), limit = step.search(state), self.limit
        ranking = Ranking(search, instances[0])
        ranked = ranking.survey(limit if limit is None else max(limit, 1))
        # Only the first aggregate that refuses shows its hosts.
        rejections = itertools.islice(
            funnel.rejections(ranking), limit if ranked or not step.tried else 0
        )
        if ranked and goes_by_rank(instances):
            refusal = None
            hints = [search.stack.outcomes(search.table, ranked[0].host, instances[0])]
        else:
            planned = as_booked(state.leases, search, instances) or plan(search, instances, 0)
            refusal, hints = planned.refusal, [one.hints for one in planned.placements]
        miss = nearest_miss(search, instances, refusal) if refusal else None
        answer: Explanation = {
            "aggregate": step.aggregate,
            "stack": search.stack.name,
            "funnel": funnel.stages(ranking),
            "ranked": [{"host": one.host.name, "score": one.score} for one in ranked[:limit]],
            "shares": {one.host.name: ranking.shares(one) for one in ranked[:limit][:_LEADERS]},
            "rejected": {host: {"by": by, "why": why} for host, (by, _), why in rejections},
            "hints": {} if refusal else worst(hints),
            "warnings": unused_spec_warnings(search, instances, must_get_devices=not refusal),
            "fits": (step.tried[-1]["fits"] if step.tried else {}) | {step.aggregate: len(hints)},
            "refusal": refusal.text if refusal else None,
            "nearest_miss": {"aggregate": step.aggregate, **miss} if miss else None,
        }
        return answer if refusal else Proposal(answer)

    def refuse(
        self, state: State, resolved: ResolvedRequest, tried: list[Explanation]
    ) -> Proposal[Explanation]:
        first = tried[0] if tried else _nowhere()
        miss = next(filter(None, (one["nearest_miss"] for one in tried)), None)
        fits, refusal = tried[-1]["fits"] if tried else {}, resolved.route.refusal(tried)
        return Proposal({**first, "fits": fits, "refusal": refusal, "nearest_miss": miss})


def _nowhere() -> Explanation:
    return {
        "aggregate": None,
        "stack": None,
        "funnel": [],
        "ranked": [],
        "shares": {},
        "rejected": {},
        "hints": {},
        "warnings": [],
        "fits": {},
        "refusal": None,
        "nearest_miss": None,
    }
