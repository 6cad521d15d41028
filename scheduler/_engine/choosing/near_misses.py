"""Finds the one constraint without which a refused request would fit."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from scheduler._engine.choosing.funnel import Rejection
from scheduler._engine.choosing.placement import Refusal
from scheduler._engine.choosing.placing import plan
from scheduler._engine.choosing.search import Search
from scheduler._model.claim import Claim
from scheduler._model.request import Instance
from scheduler._model.results import NearestMiss
from scheduler.errors import SchedulerError


def nearest_miss(
    search: Search, instances: Sequence[Instance], refusal: Refusal, own: Collection[Claim] = ()
) -> NearestMiss | None:
    """The one constraint without which all of the request would fit, if there is one."""
    for miss in refusal.near_misses:
        # This shows plugins hosts that they would never have seen, and must not fail the call.
        with contextlib.suppress(SchedulerError):
            if proven := _proven(replace(search, waived=miss.constraint), instances, own, miss):
                return NearestMiss(relax=str(miss.constraint), host=proven.host, why=proven.why)
    return None


def _proven(
    relaxed: Search, instances: Sequence[Instance], own: Collection[Claim], miss: Rejection
) -> Rejection | None:
    """A host that only the waived constraint stops, if the request fits without it."""
    is_single = len(instances) == 1
    if is_single and not plan(relaxed.only(miss.host), instances, 0, own).refusal:
        return miss
    # Another instance, a tree or a per-host plugin is in the way there. Elsewhere it may not be.
    chosen = plan(relaxed, instances, 0, own)
    if chosen.refusal or not is_single:
        return None if chosen.refusal else miss
    strict = replace(relaxed, waived=None).only(chosen.placements[0].host)
    refusal = plan(strict, instances, 0, own).refusal
    return refusal.near_misses[0] if refusal and refusal.near_misses else None
