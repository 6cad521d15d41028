"""Shows what a request would get, and claims nothing."""

import itertools
from dataclasses import dataclass
from typing import Any

from scheduler._engine.choosing import funnel
from scheduler._engine.choosing.near_misses import nearest_miss
from scheduler._engine.choosing.placing import goes_by_rank, plan
from scheduler._engine.choosing.ranking import Ranking
from scheduler._engine.judging.hints import worst
from scheduler._leases.inside import as_booked
from scheduler._model.request import Request
from scheduler._planners.router import Refused, ResolvedRequest, Task
from scheduler._planners.unused_specs import check_gets_its_devices, without_effect
from scheduler._state.proposal import Proposal
from scheduler._state.state import State
from scheduler._state.views import Json

_LEADERS = 5


@dataclass
class Explaining(Task[Json]):
    method = "explain_here"

    request: Request
    limit: int | None

    def arguments(self) -> dict[str, Any]:
        return {"limit": self.limit}

    def abridged(self, tried: list[Refused]) -> list[Refused]:
        return [{"fits": one["fits"]} for one in tried]

    def attempt(
        self,
        state: State,
        resolved: ResolvedRequest,
        aggregate: str,
        tried: list[Refused],
        is_last_round: bool,
    ) -> Proposal[Json] | Refused:
        (search, instances), limit = resolved.search(state, aggregate), self.limit
        ranking = Ranking(search, instances[0])
        ranked = ranking.survey(limit if limit is None else max(limit, 1))
        rejections = itertools.islice(funnel.rejections(ranking), limit)
        answer: Json = {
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
            planned = as_booked(state.book, search, instances) or plan(search, instances, 0)
            refusal, hints = planned.refusal, [one.hints for one in planned.placements]
        if not refusal:
            check_gets_its_devices(search, aggregate, instances)
        miss = refusal and nearest_miss(search, instances, refusal)
        answer |= {
            "hints": {} if refusal else worst(hints),
            "warnings": without_effect(search, aggregate, instances),
            "fits": {aggregate: len(hints)},
            "refusal": refusal and refusal.text,
            "nearest_miss": miss and {"aggregate": aggregate, **miss},
        }
        if refusal:
            # Only the first aggregate's hosts are shown.
            return answer | {"rejected": {}, "ranked": []} if tried else answer
        return Proposal(answer | {"fits": _fits([*tried, answer])})

    def refuse(
        self, state: State, resolved: ResolvedRequest, tried: list[Refused]
    ) -> Proposal[Json]:
        answer = (tried[0] if tried else _nowhere()) | {
            "fits": _fits(tried),
            "refusal": resolved.route.refusal(tried),
            "nearest_miss": next(filter(None, (one["nearest_miss"] for one in tried)), None),
        }
        return Proposal(answer)


def _fits(tried: list[Json]) -> dict[str, int]:
    return {name: count for answer in tried for name, count in answer["fits"].items()}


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
