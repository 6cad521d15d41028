"""Takes a host out of service, back in, or away for good."""

from collections.abc import Callable

from scheduler._model.amounts import size_of
from scheduler._model.claim import Claim, Origin
from scheduler._model.input.parsing import Name, Text
from scheduler._model.policy import Fleet, Policy
from scheduler._service.access import OPERATOR
from scheduler._service.naming import named_host
from scheduler._service.placing.moving import move_request
from scheduler._service.placing.rehearsal import Rehearsal, Snapshot, handed_over
from scheduler._service.policy.advice import some
from scheduler._service.policy.editing import Edit, edit, read_fleet
from scheduler._service.registry import Call, declare
from scheduler._service.views import Json
from scheduler.errors import Conflict, SchedulerError

_DRAINING = "draining"


@declare(OPERATOR)
def disable_host(call: Call, name: Name, reason: Text) -> Json:
    return _set_disabled(call, "disable_host", name, lambda _: reason)


@declare(OPERATOR)
def enable_host(call: Call, name: Name) -> Json:
    return _set_disabled(call, "enable_host", name, lambda _: False)


@declare(OPERATOR)
def drain_host(call: Call, name: Name, reason: Text | None = None) -> Json:
    """Disable it, and say where each instance would fit once those before it have moved."""
    answer = _set_disabled(call, "drain_host", name, lambda old: reason or old or _DRAINING)
    with call.core.lock:
        snapshot, draw = Snapshot.of(call.core.replica), call.core.draw
        host = named_host(call, name)
        claims = {claim.instance_uuid: claim for claim in host.claims.values()}
        moves = {uuid: call.core.replica.claims_of(uuid)[1:] for uuid in claims}
        strangers = {uuid: call.core.replica.claims_of(uuid) for uuid in host.unclaimed()}
    if theirs := handed_over(call, snapshot.policy, "drain_host", name=name):
        return dict(theirs)

    rehearsal = Rehearsal(snapshot)
    remaining = [
        _row(uuid, claim, why=f"is moving to {moves[uuid][0].host}: confirm or revert that")
        if moves[uuid]
        else _next_home(rehearsal, claim, draw)
        for uuid, claim in sorted(claims.items(), key=lambda item: _turn(item[1]))
    ]
    unknown = [
        _row(uuid, theirs[0], why=f"has its claim on {theirs[0].host}, but is still listed here")
        if theirs
        else _row(uuid, None, why="has no claim here, so its size is unknown")
        for uuid, theirs in strangers.items()
    ]
    return answer | {"instances": remaining + unknown}


@declare(OPERATOR)
def delete_host(call: Call, name: Name, release_claims: bool = False) -> Json:
    def propose(policy: Policy) -> Edit:
        host = named_host(call, name)
        instances = sorted({claim.instance_uuid for claim in host.claims.values()})
        if instances and not release_claims:
            raise Conflict(
                f"{name} has claims, for {some(instances)}: move them, or use --release-claims"
            )
        leases = sorted({hold.lease_id or "" for hold in host.holds.values()})
        if leases and not release_claims:
            raise Conflict(
                f"{name} has leases, {some(leases)}: disable it so that they move, "
                "or use --release-claims"
            )
        # It may report again, and must then be neither another team's nor back in service.
        may_return = host.record.report or host.record.mirror
        disabled = {name: False} if name in policy.disabled and not may_return else {}
        is_reporting = host.record.report and not host.record.down
        warnings = [f"{name} was still reporting, and returns if its agent runs on"]
        fleet = Fleet.model_validate({"disabled": disabled})
        return Edit(fleet, deleted_host=name, warnings=warnings if is_reporting else [])

    return edit(call, "delete_host", propose)


def _set_disabled(
    call: Call, action: str, name: str, reason: Callable[[str | None], str | bool]
) -> Json:
    def propose(policy: Policy) -> Edit:
        if name not in policy.disabled:
            named_host(call, name)
        return Edit(read_fleet(call, {"disabled": {name: reason(policy.disabled.get(name))}}))

    return edit(call, action, propose)


def _turn(claim: Claim) -> tuple[list[int], str]:
    """The largest first, being the hardest to place."""
    return [-part for part in size_of(Origin.of(claim).instance.demand)], claim.instance_uuid


def _next_home(rehearsal: Rehearsal, claim: Claim, draw: str) -> Json:
    try:
        aggregate, placements = rehearsal.place(
            move_request(rehearsal.table.policy, claim, {}), draw, claim
        )
    except SchedulerError as problem:
        return _row(claim.instance_uuid, claim, why=str(problem))
    rehearsal.keep(placements)
    return _row(claim.instance_uuid, claim, placements[0].host, aggregate)


def _row(
    uuid: str,
    claim: Claim | None,
    host: str | None = None,
    aggregate: str | None = None,
    why: str | None = None,
) -> Json:
    return {
        "instance_uuid": uuid,
        "project_id": claim and claim.project_id,
        "fits_on": host,
        "aggregate": aggregate,
        "refusal": why,
    }
