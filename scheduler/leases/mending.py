"""Keeps a reservation when its room fails it: it moves, or is flagged at risk."""

from dataclasses import replace

from scheduler.leases import steps
from scheduler.leases.planner import Planner
from scheduler.model.lease import Lease


def mend(planner: Planner, lease: Lease) -> None:
    """For a lease that is reserved or active. One whose time has come is started if it can be."""
    draft = planner.draft
    is_due = steps.is_due(draft, lease)
    causes = steps.obstacles(draft, lease) if is_due else steps.troubles(draft, lease)
    # Room that an instance is in can move only once that instance has been released.
    occupied = {claim.host for claim in draft.inside(lease)}
    stuck = {hold.uuid for hold in lease.holds if hold.host in occupied} & causes.keys()
    if loose := causes.keys() - stuck:
        if not (moved := _moved(planner, lease, loose)):
            steps.flag(draft, lease, min(causes.values()))
            return
        moved = replace(moved, at_risk=lease.at_risk if stuck else None)
        lease = draft.put(moved, "move", min(causes[uuid] for uuid in loose))
    lease = steps.flag(draft, lease, min((causes[uuid] for uuid in stuck), default=None))
    if is_due:
        steps.start(draft, lease)


def _moved(planner: Planner, lease: Lease, loose: set[str]) -> Lease | None:
    draft = planner.draft
    sound = [hold for hold in lease.holds if hold.uuid not in loose]
    # A group that keeps together may have to move as a whole.
    ways = [sound, []] if sound and lease.state == "reserved" else [sound]
    queued = [one for one in draft.live(draft.book.queued) if one.state == "queued" and one.holds]
    # The queue is only promised its turn, and a reservation was promised its time.
    for yielding in ([], queued) if queued else ([],):
        for keeping in ways:
            with draft.without(yielding):
                moved = planner.rehoused(lease, keeping)
            if isinstance(moved, Lease):
                for other in yielding:
                    draft.put(other.unbooked())
                return moved
    return None
