"""Turns what the engine found into claims, records and errors."""

from dataclasses import replace
from typing import Any

from scheduler._engine.choosing.near_misses import nearest_miss
from scheduler._engine.choosing.placement import Placement, Refusal, check_is_final
from scheduler._engine.choosing.search import CAPACITY, STRICT_HINTS, Search
from scheduler._leases.inside import enclosed
from scheduler._model.amounts import DISK_GB, MEMORY_MB, VCPU, Countable
from scheduler._model.claim import Claim, Origin
from scheduler._model.decision import Attempt, Decision, NearestMiss
from scheduler._model.request import Instance, new_id
from scheduler._service.placing.orders import Order
from scheduler._service.registry import Call
from scheduler._service.replica import Replica
from scheduler._service.views import Json
from scheduler.errors import HintNotHonored, InvalidRequest, NoValidHost, SchedulerError


def pending_claim(
    replica: Replica, placement: Placement, aggregate: str, origin: Origin, texts: dict[str, str]
) -> Claim:
    """The claims of one request are given the same `texts`, to share what is large."""
    now, (encoded, shared) = replica.clock(), origin.split(texts)
    claim = placement.claim(
        id=new_id(),
        starts_at=now,
        expires_at=now + replica.settings.claim_timeout,
        aggregate=aggregate,
        revision=replica.revision,
        origin=encoded,
        shared=shared,
    )
    return enclosed(replica.book, claim, placement.instance)


def as_destination(claim: Claim) -> Claim:
    return replace(claim, move="destination", expires_at=None)


def refused_attempt(
    search: Search, aggregate: str, instances: list[Instance], refusal: Refusal, own: list[Claim]
) -> Attempt:
    # For several instances it takes a whole plan for each guess, which is left to `explain`.
    miss = nearest_miss(search, instances, refusal, own) if len(instances) == 1 else None
    return as_attempt(aggregate, search.stack.name, refusal, miss)


def as_attempt(
    aggregate: str, stack: str, refusal: Refusal, miss: NearestMiss | None = None
) -> Attempt:
    return Attempt(
        aggregate=aggregate,
        stack=stack,
        refusal=refusal.text,
        for_hints=refusal.for_hints,
        is_doubtful=refusal.is_doubtful,
        funnel=refusal.funnel,
        nearest_miss=miss,
    )


def new_decision(
    call: Call, name: str, project_id: str | None, request: Json, **outcome: Any
) -> Decision:
    """A decision's record, with as much of its outcome as is known."""
    outcome.setdefault("draw", call.core.draw)
    replica = call.core.replica
    return Decision(
        request_id=call.context.request_id,
        call=name,
        decided_at=replica.clock(),
        project_id=project_id,
        policy_version=replica.policy.version,
        request=request,
        **outcome,
    )


def recorded_refusal(
    call: Call, order: Order, name: str, tried: list[Attempt], remark: str = ""
) -> SchedulerError:
    """The error for a request that every aggregate of its route has refused."""
    replica, request = call.core.replica, order.request
    refusal = order.route.refusal({one["aggregate"]: one["refusal"] for one in tried}) + remark
    for attempt in tried:
        check_is_final(attempt["funnel"], refusal)
    with call.core.lock, call.transaction() as transaction:
        order.check_policy(replica.table)
        asked = request.project_id, request.to_json()
        record = new_decision(call, name, *asked, tried=tried, refusal=refusal)
        uuids = dict.fromkeys(instance.uuid for instance in order.instances)
        request_id = replica.decisions(transaction.session).add(record, uuids)
    return refusal_error(call, record, request_id)


def count_placed(call: Call, name: str) -> None:
    call.core.meter.count("decisions", name, "placed", "")


def refusal_error(call: Call, record: Decision, request_id: str) -> SchedulerError:
    """This also counts the refusal."""
    cause = _cause(record, call.core.replica.settings.countable_capabilities)
    call.core.meter.count("decisions", record.call, "refused", cause)
    kind: type[SchedulerError] = NoValidHost
    if any(one.get("is_doubtful") for one in record.tried):
        kind = InvalidRequest
    elif any(one["for_hints"] for one in record.tried):
        kind = HintNotHonored
    return kind(f"{record.refusal} (request {request_id})")


def _cause(record: Decision, countable: Countable) -> str:
    """What dropped the last hosts of the first aggregate, in words that no caller chooses."""
    if not record.tried:
        return "other" if record.call in ("extend_lease", "resize_private_aggregate") else "routing"
    first = record.tried[0]
    if first["for_hints"]:
        return STRICT_HINTS
    emptying = (one["stage"] for one in first["funnel"] if not one["left"])
    by, _, subject = (stage := next(emptying, "other")).partition(": ")
    is_common = by == CAPACITY and subject in (VCPU, MEMORY_MB, DISK_GB, *countable.values())
    return stage if is_common else by
