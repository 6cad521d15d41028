"""The claims of one server group, counted as they come and go."""

from collections import Counter

from scheduler.model.claim import Claim


class Roster:
    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self.instances: Counter[str] = Counter()
        #: The members on each host, but for those that are moving.
        self.settled: Counter[str] = Counter()
        self.moving: dict[str, Claim] = {}

    @property
    def hosts(self) -> set[str]:
        return {*self.settled, *(claim.host for claim in self.moving.values())}

    def put(self, claim: Claim) -> None:
        if claim.id in self.claims:
            self.drop(claim.id)
        self.claims[claim.id] = claim
        self.instances[claim.instance_uuid] += 1
        if claim.is_moving:
            self.moving[claim.id] = claim
        else:
            self.settled[claim.host] += 1

    def drop(self, claim_id: str) -> None:
        claim = self.claims.pop(claim_id)
        _lower(self.instances, claim.instance_uuid)
        if not self.moving.pop(claim_id, None):
            _lower(self.settled, claim.host)


def _lower(counts: Counter[str], key: str) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
