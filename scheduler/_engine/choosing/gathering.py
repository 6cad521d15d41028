"""Looks ahead for a group that is to stay together: which domains could hold all of a request."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from scheduler._engine.choosing.ranking import Ranking
from scheduler._engine.fleet.columns import Mask, Numbers
from scheduler._engine.fleet.topology import Domains
from scheduler._engine.judging.conditions import within_reach
from scheduler._model.request import Instance, are_alike


class Gathering:
    """`ranking` is the first instance's, and is used up here."""

    def __init__(self, ranking: Ranking, domains: Domains, instances: Sequence[Instance]) -> None:
        search = ranking.search
        self._numbers = domains.numbers
        self._wanted = len(instances)
        kinds = Counter(search.needs_of(instance) for instance in instances)
        usable = ranking.passing if are_alike(instances) else search.scope
        names = {name for needs in kinds for name in needs.totals}
        free = {name: within_reach(search.table, name) * usable for name in names}

        #: For each host, at most how many of the instances its domain holds.
        self._most: Numbers = np.zeros(len(usable))
        for needs, count in kinds.items():
            copies = [free[name] // amount for name, amount in needs.totals.items()]
            each = np.minimum.reduce([usable * float(count), *copies])
            self._most += np.minimum(domains.total(each), count)
        for name in names:
            wanted = sum(needs.totals.get(name, 0) * count for needs, count in kinds.items())
            is_short = domains.total(free[name]) < wanted
            self._most[is_short] = np.minimum(self._most[is_short], self._wanted - 1)

        #: A host of each domain that the first instance could go to, the best first.
        firsts: dict[int, int] = {}
        for row in ranking.in_order():
            if domains.known[row]:
                firsts.setdefault(int(self._numbers[row]), row)
        self._rows = list(firsts.values())

    def domains(self, at_least_one: bool) -> Iterator[Mask]:
        """Those that have the totals, in the order of their best hosts; or else the roomiest."""
        rows = [row for row in self._rows if self._most[row] >= self._wanted]
        if at_least_one and self._rows and not rows:
            rows = [max(self._rows, key=self._most.__getitem__)]
        return map(self._around, rows)

    def _around(self, row: int) -> Mask:
        same: Mask = self._numbers == self._numbers[row]
        return same
