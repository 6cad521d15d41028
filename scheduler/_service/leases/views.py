"""Leases and their events as the plain JSON values that calls return."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from scheduler._leases.book import Book
from scheduler._model.claim import Claim
from scheduler._model.lease import Event, Lease
from scheduler._service.times import iso_time
from scheduler._service.views import room_view


def lease_view(lease: Lease, instances: Collection[Claim]) -> dict[str, Any]:
    # A queued lease is promised a time. Its hosts change as the queue moves.
    holds = () if lease.state in ("queued", "cancelled") else lease.holds
    return {
        "id": lease.id,
        "state": lease.state,
        "start": None if lease.start is None else iso_time(lease.start),
        "end": None if lease.end is None else iso_time(lease.end),
        "duration": lease.duration,
        "project_id": lease.project_id,
        "aggregate": lease.aggregate,
        "private": lease.private.name if lease.private else None,
        "created_at": iso_time(lease.created_at),
        "priority": lease.priority,
        "preemptible": lease.preemptible,
        "preemptions": lease.preemptions,
        "owed": lease.owed,
        "at_risk": lease.at_risk,
        "request": lease.shown_request,
        "selections": [room_view(lease.claim_of(hold)) | {"alternates": []} for hold in holds],
        "instances": sorted({claim.instance_uuid for claim in instances}),
        "overstaying": sorted({claim.instance_uuid for claim in instances if claim.overstays}),
        "warnings": list(lease.warnings),
    }


def lease_views(book: Book, leases: list[Lease]) -> list[dict[str, Any]]:
    """With their positions in the queue."""
    positions, lengths = {}, Counter[str]()
    if any(lease.state == "queued" for lease in leases):
        for queued in sorted(map(book.leases.__getitem__, book.queued), key=lambda one: one.turn):
            lengths[queued.aggregate] += 1
            positions[queued.id] = lengths[queued.aggregate]
    return [
        lease_view(lease, book.instances(lease.id)) | {"position": positions.get(lease.id)}
        for lease in leases
    ]


def event_view(cursor: int, event: Event) -> dict[str, Any]:
    return {
        "id": event.id,
        "cursor": cursor,
        "type": f"lease.{event.type}",
        "at": iso_time(event.at),
        "reason": event.reason,
        "lease": event.lease,
    }
