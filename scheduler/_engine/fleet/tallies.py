"""What the fleet has anywhere, kept up host by host so that no call has to count it."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from scheduler._engine.fleet.host import Host


class Tallies:
    def __init__(self) -> None:
        #: How many hosts have each.
        self.fact_keys: Counter[str] = Counter()
        self.levels: Counter[str] = Counter()
        self.intricate_classes: Counter[str] = Counter()
        #: The pools that serve each aggregate, and under None all of them.
        self.pools: dict[str | None, dict[str, Host]] = defaultdict(dict)

    def replace(self, old: Host | None, new: Host | None) -> None:
        _recount(self.fact_keys, old.facts.keys() if old else (), new.facts.keys() if new else ())
        _recount(
            self.levels, old.topology.keys() if old else (), new.topology.keys() if new else ()
        )
        _recount(
            self.intricate_classes,
            old.intricate_classes if old else (),
            new.intricate_classes if new else (),
        )
        if old and old.shares_with is not None:
            for aggregate in (None, *old.shares_with):
                del self.pools[aggregate][old.name]
                if not self.pools[aggregate]:
                    del self.pools[aggregate]
        if new and new.shares_with is not None:
            for aggregate in (None, *new.shares_with):
                self.pools[aggregate][new.name] = new


def _recount(counts: Counter[str], before: Iterable[str], after: Iterable[str]) -> None:
    """`Counter.subtract` would keep every key that was ever reported."""
    if before != after:
        for key in after:
            counts[key] += 1
        for key in before:
            counts[key] -= 1
            if not counts[key]:
                del counts[key]
