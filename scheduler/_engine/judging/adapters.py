"""Runs a site's plugins, which see one host at a time, among those that read columns.

They are wrapped and not subclassed, so that no name of theirs can clash with one of the engine's.
"""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

import numpy as np

from scheduler._engine.fleet.columns import Numbers, Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.driver import ColumnDriver
from scheduler._engine.judging.plugins import ColumnWeigher, Plugin, of_range
from scheduler._engine.judging.site_plugins import Driver, HostFilter, HostWeigher, SitePlugin
from scheduler._engine.judging.ties import Lots, best_first
from scheduler._engine.judging.views import HostView, InstanceView
from scheduler._model.request import Instance

S = TypeVar("S", bound=SitePlugin)


class Adapter(Plugin, Generic[S]):
    def __init__(self, theirs: S) -> None:
        self._theirs = theirs
        self._last: tuple[Instance, InstanceView] | None = None

    def describe_hints(self) -> Iterable[Mapping[str, Any]]:
        return self._theirs.describe_hints()

    def meets(self, hint: str, table: HostTable, host: Host, instance: Instance) -> bool:
        return self._theirs.honors(hint, HostView(host), self._view(instance))

    @property
    def judges_hints(self) -> bool:
        return type(self._theirs).honors is not SitePlugin.honors

    def reads_extra_spec(self, key: str, table: HostTable) -> bool:
        keys: Iterable[str] = self._theirs.extra_spec_keys
        return any(fnmatchcase(key, one) for one in ([keys] if isinstance(keys, str) else keys))

    def _view(self, instance: Instance) -> InstanceView:
        """One for all the hosts that it is asked about, since its hints may be large to copy."""
        if not self._last or self._last[0] is not instance:
            self._last = instance, InstanceView(instance)
        return self._last[1]


class FilterAdapter(Adapter[HostFilter]):
    def passes(self, host: Host, instance: Instance) -> bool:
        return bool(self._theirs.host_passes(HostView(host), self._view(instance)))


class WeigherAdapter(Adapter[HostWeigher], ColumnWeigher):
    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        weigh, view = self._theirs.weigh, self._view(instance)
        raw = np.empty(len(rows))
        for at, row in enumerate(rows.tolist()):
            table.pause()
            raw[at] = float(weigh(HostView(table.hosts[row]), view))
        if not np.isfinite(raw).all():
            raise ValueError("weigh() must return a finite number")
        return of_range(raw)


class DriverAdapter(Adapter[Driver], ColumnDriver):
    def turns(
        self, table: HostTable, rows: Rows, scores: Numbers, lots: Lots, instance: Instance
    ) -> Iterator[int]:
        untried = {HostView(table.hosts[rows[at]]): at for at in best_first(scores, lots)}
        for host in self._theirs.order(list(untried), self._view(instance)):
            if host not in untried:
                raise ValueError("order() must return hosts that it was given, each at most once")
            yield untried.pop(host)
