"""Changes how many whole hosts a lease has."""

from collections.abc import Collection
from dataclasses import replace

from scheduler._engine.choosing.placement import Refusal
from scheduler._leases import steps
from scheduler._leases.draft import Draft
from scheduler._leases.planner import Planner
from scheduler._model.lease import Lease
from scheduler._model.request import new_id


def grow(planner: Planner, lease: Lease, count: int) -> Refusal | None:
    members = [*lease.members, *(new_id() for _ in range(count - len(lease.members)))]
    grown = _with_members(lease, members)
    if lease.state == "queued":
        outcome = planner.at_best(grown).refusal or grown.unbooked()
    else:
        outcome = planner.rehoused(grown, lease.holds)
    if isinstance(outcome, Refusal):
        return outcome
    planner.draft.put(outcome)
    return None


def shrink(draft: Draft, lease: Lease, count: int) -> None:
    """Hosts with instances go last, and those that are in trouble first."""
    busy, ailing = {claim.host for claim in draft.inside(lease)}, steps.troubles(draft, lease)
    needed = {hold.uuid for hold in lease.holds if hold.host in busy}
    ranked = sorted(lease.members, key=lambda uuid: (uuid not in needed, uuid in ailing))
    keep(draft, lease, set(ranked[:count]))


def keep(draft: Draft, lease: Lease, members: Collection[str]) -> None:
    holds = tuple(hold for hold in lease.holds if hold.uuid in members)
    fewer = _with_members(lease, [uuid for uuid in lease.members if uuid in members])
    draft.put(replace(fewer, holds=holds))


def _with_members(lease: Lease, members: list[str]) -> Lease:
    return replace(lease, request=lease.request | {"instances": [{"uuid": u} for u in members]})
