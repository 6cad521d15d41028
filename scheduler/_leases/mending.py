"""Keeps a reservation when its room fails it: it moves, or is flagged at risk."""

import itertools
from dataclasses import replace

from scheduler._leases import steps
from scheduler._leases.draft import Draft
from scheduler._leases.planner import Planner
from scheduler._leases.soundness import HANDOVER_S, awaits_reports, without_room
from scheduler._model.amounts import Allocations
from scheduler._model.claim import Claim
from scheduler._model.lease import Lease


def mend(planner: Planner, lease: Lease) -> None:
    """For a lease that is reserved or active. One whose time has come is started if it can be."""
    draft = planner.draft
    is_to_start = steps.time_has_come(draft, lease)
    if is_to_start and awaits_reports(draft.book.table, lease.claims()):
        steps.flag(draft, lease, "a host has yet to report since an outage")
        return
    if is_to_start:
        causes = steps.obstacles(planner, lease)
    else:
        causes = planner.unsuitable_at_best(lease) | _foreseen(draft, lease)
    # Room that an instance is in can move only once that instance has been released.
    occupied = {claim.host for claim in draft.inside(lease)}
    stuck = {hold.uuid for hold in lease.holds if hold.host in occupied} & causes.keys()
    if loose := causes.keys() - stuck:
        if not (moved := _move(planner, lease, loose, min(causes[uuid] for uuid in loose))):
            steps.flag(draft, lease, min(causes.values()))
            return
        lease = moved
    lease = steps.flag(draft, lease, min((causes[uuid] for uuid in stuck), default=None))
    if is_to_start:
        steps.start(draft, lease)


def _foreseen(draft: Draft, lease: Lease) -> dict[str, str]:
    def is_overstayed(hold: Claim) -> bool:
        hosts = filter(None, map(draft.book.table.get, hold.places))
        times = (claim.overstays_since for host in hosts for claim in host.claims.values())
        return any(since is not None and since + HANDOVER_S <= draft.now for since in times)

    causes = steps.troubles(draft, lease)
    if lease.state == "reserved" and (holds := list(filter(is_overstayed, lease.claims()))):
        with draft.without([lease]):
            table = draft.calendar.during(lease.start or 0, lease.until)
            causes = without_room(table, holds, None) | causes
    return causes


def _move(planner: Planner, lease: Lease, loose: set[str], cause: str) -> Lease | None:
    draft = planner.draft
    sound = [hold for hold in lease.holds if hold.uuid not in loose]
    # A group that keeps together may have to move as a whole.
    ways = [sound, []] if sound and lease.state == "reserved" else [sound]
    # The queue is only promised its turn, and a reservation was promised its time.
    queued = [] if lease.is_best_effort else draft.queued_with_holds()
    for yielding, keeping in itertools.product([[], queued] if queued else [[]], ways):
        with draft.without(yielding):
            moved = planner.rehoused(lease, keeping)
        if isinstance(moved, Lease):
            risk = lease.at_risk if steps.troubles(draft, moved) else None
            is_elsewhere = _room(moved) != _room(lease)
            moved = draft.put(replace(moved, at_risk=risk), "move" if is_elsewhere else None, cause)
            draft.displace(yielding, by=lease.id)
            return moved
    return None


def _room(lease: Lease) -> list[Allocations]:
    return [hold.allocations for hold in lease.holds]
