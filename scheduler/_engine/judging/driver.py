"""What a driver is: it says who has room, and in which order hosts are tried."""

import abc
from collections.abc import Iterable
from typing import ClassVar

from scheduler._engine.fleet.columns import Numbers, Rows
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging import conditions
from scheduler._engine.judging.plugins import Check, Plugin
from scheduler._engine.judging.ties import Lots
from scheduler._model.amounts import Amounts
from scheduler._model.request import Instance


class ColumnDriver(Plugin, abc.ABC):
    """Unless it says otherwise, an instance takes its flavor's amounts from a shared host."""

    takes_whole_hosts: ClassVar[bool] = False

    @abc.abstractmethod
    def turns(
        self, table: HostTable, rows: Rows, scores: Numbers, lots: Lots, instance: Instance
    ) -> Iterable[int]:
        """Positions in `rows`, in the order in which to try them."""

    def room(self, table: HostTable, demand: Amounts) -> Iterable[Check]:
        return conditions.room(table, demand)
