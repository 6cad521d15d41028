"""The drivers for hosts that instances share."""

from collections.abc import Iterator

import numpy as np

from scheduler._engine.fleet.columns import Numbers, Rows
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins.ordering import ColumnDriver, TieBreaker, best_first
from scheduler._model.request import Instance


class FilterDriver(ColumnDriver):
    """The best score wins."""

    def turns(
        self, table: HostTable, rows: Rows, scores: Numbers, lots: TieBreaker, instance: Instance
    ) -> Iterator[int]:
        return best_first(scores, lots)


class ChanceDriver(ColumnDriver):
    """Every host that passes is as likely as any other."""

    def turns(
        self, table: HostTable, rows: Rows, scores: Numbers, lots: TieBreaker, instance: Instance
    ) -> Iterator[int]:
        return best_first(np.zeros_like(scores), lots)
