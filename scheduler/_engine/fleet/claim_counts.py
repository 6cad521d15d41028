"""What the table counts of the claims: each server group's members, and the sizes asked for."""

import copy
from collections import Counter

from scheduler._engine.fleet.inventory import LeaseUsage
from scheduler._model.amounts import Allocations
from scheduler._model.claim import Claim

#: How many instances are remembered.
WINDOW = 2000
Size = tuple[tuple[str, int], ...]


class Roster:
    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self.instances: Counter[str] = Counter()
        #: The members on each host, but for those that are moving.
        self.settled: Counter[str] = Counter()
        self.moving: dict[str, Claim] = {}
        #: The hosts on which leases hold room for members.
        self.booked: Counter[str] = Counter()
        self._leased: LeaseUsage[tuple[str, str]] = LeaseUsage()

    def __copy__(self) -> "Roster":
        other = Roster()
        vars(other).update({name: copy.copy(part) for name, part in vars(self).items()})
        return other

    @property
    def hosts(self) -> set[str]:
        return {*self.settled, *(claim.host for claim in self.moving.values())}

    def put(self, claim: Claim) -> None:
        if claim.id in self.claims:
            self.drop(claim.id)
        self.claims[claim.id] = claim
        _add(self.instances, claim.instance_uuid, 1)
        if claim.is_moving:
            self.moving[claim.id] = claim
        else:
            self._settle(claim, 1)

    def drop(self, claim_id: str) -> None:
        claim = self.claims.pop(claim_id)
        _add(self.instances, claim.instance_uuid, -1)
        if not self.moving.pop(claim_id, None):
            self._settle(claim, -1)

    def _settle(self, claim: Claim, count: int) -> None:
        if claim.is_hold:
            _add(self.booked, claim.host, count)
        if claim.within:
            count = self._leased.add((claim.within, claim.host), claim, count)
        _add(self.settled, claim.host, count)


def _add(counts: Counter[str], key: str, count: int) -> None:
    counts[key] += count
    if not counts[key]:
        del counts[key]


class RequestMix:
    def __init__(self) -> None:
        self._recent: dict[str, Allocations] = {}
        self._unseen = 0
        self._sizes: Counter[Size] = Counter()

    def note(self, instance_uuid: str, allocations: Allocations) -> None:
        """An instance counts once, however often it asks."""
        self._unseen += instance_uuid not in self._recent
        self._recent[instance_uuid] = allocations
        if len(self._recent) > WINDOW:
            del self._recent[next(iter(self._recent))]

    def sizes(self) -> Counter[Size]:
        """The same object until a fifth of the mix is new, so that work based on it can be kept."""
        if self._unseen * 5 >= len(self._recent) > 0:
            self._sizes, self._unseen = Counter(map(_size, self._recent.values())), 0
        return self._sizes


def _size(allocations: Allocations) -> Size:
    totals: Counter[str] = Counter()
    for amounts in allocations.values():
        totals.update(amounts)
    return tuple(sorted(totals.items()))
