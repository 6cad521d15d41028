"""Finds, by totals alone, the moments at which a request might start.

It is an upper bound, which spares the engine the many moments at which nothing could fit.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from scheduler._engine.fleet.columns import Mask, Numbers, Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.inventory import InventoryUsage
from scheduler._engine.fleet.table import HostTable
from scheduler._leases.calendar import PRESENCE, Timeline
from scheduler._model.amounts import Amounts


@dataclass(frozen=True, slots=True)
class LeastDemand:
    """The least that a request needs."""

    hosts: Mask
    #: For each instance, from its host.
    amounts: Amounts
    count: int
    most_on_a_host: int


def openings(
    present: HostTable,
    timeline: Timeline,
    minimum: LeastDemand,
    duration: float,
    since: int,
    before: float,
) -> list[int]:
    """In order. Room only grows when a hold ends, so no other moment needs trying."""
    held = timeline.overlapping(since, before + duration)
    later = np.unique(timeline.ends[held & (timeline.ends < before)])
    starts = np.concatenate([[since], later])
    held &= minimum.hosts.take(timeline.rows)
    rows, begins, ends, copies = _stretches(present, timeline, minimum, held, since)

    supply, below = np.zeros(len(starts)), 0.0
    follows = np.concatenate([[False], rows[1:] == rows[:-1]])
    for level in np.unique(copies[copies > 0]):
        # A host gives this many for a start in any run of such stretches that is long enough.
        enough = copies >= level
        goes_on = enough & follows & np.roll(enough, 1)
        opens, closes = begins[enough & ~goes_on], ends[enough & ~np.roll(goes_on, -1)]
        long = opens + duration <= closes
        opened = np.searchsorted(np.sort(opens[long]), starts, "right")
        closed = np.searchsorted(np.sort(closes[long]), starts + duration, "left")
        supply += (level - below) * (opened - closed)
        below = level
    return [int(start) for start in starts[supply >= minimum.count]]


def _stretches(
    present: HostTable, timeline: Timeline, minimum: LeastDemand, held: Mask, since: int
) -> tuple[Rows, Numbers, Numbers, Numbers]:
    """Each host's future, cut where a hold starts or ends, with how many instances fit in each."""
    hosts = np.flatnonzero(minimum.hosts)
    rows = np.concatenate([hosts, timeline.rows[held], timeline.rows[held]])
    begins = np.concatenate(
        [np.full(len(hosts), since), np.maximum(timeline.starts[held], since), timeline.ends[held]]
    )
    order = np.lexsort((begins, rows))
    rows, begins = rows[order], begins[order]
    copies = np.full(len(rows), float(minimum.most_on_a_host))
    for name, amount in minimum.amounts.items():
        each = timeline.amounts[name][held]
        # Every hold also ends, so the running total is back at 0 where the next host begins.
        taken = np.concatenate([np.zeros(len(hosts)), each, -each])[order].cumsum()
        lasting = present.numbers(("lasting", name), partial(_lasting, name))
        copies = np.minimum(copies, (lasting[rows] - taken) // amount)
    ends = np.where(rows == np.roll(rows, -1), np.roll(begins, -1), np.inf)
    ends[-1:] = np.inf
    lasts = begins < ends
    return rows[lasts], begins[lasts], ends[lasts], copies[lasts]


def _lasting(resource_class: str, host: Host) -> int:
    """What it would have free if there were no leases."""
    if resource_class == PRESENCE:
        return all(claim.within for claim in host.claims.values())
    usages: Iterable[InventoryUsage] = host.usages.values()
    if host.holds or any(claim.within for claim in host.claims.values()):
        usages = host.usages_under([claim for claim in host.portions() if not claim.within])
    # A failed device counts, because any hold that is on it counts against the total.
    some = (usage for usage in usages if usage.resource_class == resource_class)
    return sum(max(0, usage.capacity - usage.used) for usage in some)
