"""What a driver is: it says who has room, and in which order hosts are tried."""

import abc
from collections.abc import Iterable, Iterator
from typing import ClassVar

from scheduler._engine.fleet.columns import Numbers, Rows
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging import conditions
from scheduler._engine.judging.plugins import Check, HostView, Plugin
from scheduler._engine.judging.ties import Lots, best_first
from scheduler._model.amounts import Amounts
from scheduler._model.request import Instance


class ColumnDriver(Plugin, abc.ABC):
    """Unless it says otherwise, an instance takes its flavor's amounts from a shared host."""

    takes_whole_hosts: ClassVar[bool] = False
    #: Whether `turns` may leave hosts out.
    is_selective: ClassVar[bool] = False

    @abc.abstractmethod
    def turns(
        self, table: HostTable, rows: Rows, scores: Numbers, lots: Lots, instance: Instance
    ) -> Iterable[int]:
        """Positions in `rows`, in the order in which to try them."""

    def room(self, table: HostTable, demand: Amounts) -> Iterable[Check]:
        return conditions.room(table, demand)


class Driver(ColumnDriver):
    """Puts the hosts that passed the filters in an order of its own."""

    is_selective = True

    @abc.abstractmethod
    def order(self, hosts: list[HostView], instance: Instance) -> Iterable[HostView]:
        """`hosts` come best score first. Any that are left out are turned down."""

    def turns(
        self, table: HostTable, rows: Rows, scores: Numbers, lots: Lots, instance: Instance
    ) -> Iterator[int]:
        untried = {HostView(table.hosts[rows[at]]): at for at in best_first(scores, lots)}
        for host in self.order(list(untried), instance):
            if host not in untried:
                raise ValueError("order() must return hosts that it was given, each at most once")
            yield untried.pop(host)
