"""The claims of one server group, counted as they come and go."""

import copy
from collections import Counter

from scheduler._engine.fleet.larger import Larger
from scheduler._model.claim import Claim


class Roster:
    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self.instances: Counter[str] = Counter()
        #: The members on each host, but for those that are moving.
        self.settled: Counter[str] = Counter()
        self.moving: dict[str, Claim] = {}
        #: The hosts on which leases hold room for members.
        self.booked: Counter[str] = Counter()
        self._leased: Larger[tuple[str, str]] = Larger()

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
