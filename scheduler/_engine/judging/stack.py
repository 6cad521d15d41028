"""A stack: the plugins that serve an aggregate, ready to run."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from scheduler._engine.fleet.columns import Numbers, Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.adapters import Adapter, DriverAdapter, FilterAdapter
from scheduler._engine.judging.driver import ColumnDriver
from scheduler._engine.judging.hints import HONORED, IGNORED, MISSED, OVERRIDES, Hint
from scheduler._engine.judging.plugins import (
    Check,
    ColumnFilter,
    ColumnWeigher,
    Plugin,
)
from scheduler._engine.judging.ties import Lots
from scheduler._model.amounts import Amounts
from scheduler._model.request import Instance, one_per_flavor
from scheduler.errors import InvalidRequest, SchedulerError

P = TypeVar("P", bound=Plugin, covariant=True)


@dataclass(frozen=True)
class Part(Generic[P]):
    """A plugin, under its name in the stack."""

    name: str
    plugin: P
    hints: tuple[Hint, ...]

    @cached_property
    def blame(self) -> "_Blame":
        return _Blame(self.name)


_OWN = Part("scheduler", Plugin(), tuple(OVERRIDES.values()))


@dataclass(frozen=True)
class Stack:
    name: str
    driver: Part[ColumnDriver]
    filters: tuple[Part[ColumnFilter | FilterAdapter], ...]
    weighers: tuple[tuple[Part[ColumnWeigher], float], ...]

    @cached_property
    def parts(self) -> list[Part[Plugin]]:
        return [self.driver, *self.filters, *(part for part, _ in self.weighers), _OWN]

    @cached_property
    def column_filters(self) -> list[Part[ColumnFilter]]:
        return self._filters_of(ColumnFilter)

    @cached_property
    def host_filters(self) -> list[Part[FilterAdapter]]:
        return self._filters_of(FilterAdapter)

    @cached_property
    def asks_host_by_host(self) -> bool:
        """Whether it has plugins whose time grows with the fleet, and may be any length."""
        return any(isinstance(part.plugin, Adapter) for part in self.parts)

    @cached_property
    def may_veto(self) -> bool:
        """Whether it can turn down a host that has passed the columns, and that has room."""
        return bool(self.host_filters) or isinstance(self.driver.plugin, DriverAdapter)

    @property
    def takes_whole_hosts(self) -> bool:
        return self.driver.plugin.takes_whole_hosts

    @property
    def hints(self) -> list[Hint]:
        return [hint for part in self.parts for hint in part.hints]

    def read_hints(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A request's hints, with each that the stack declares checked against its schema."""
        hints = dict(given)
        for hint in self.hints:
            if hint.name in hints:
                with _Blame(hint.plugin):
                    hints[hint.name] = hint.read(hints[hint.name])
        return hints

    def outcomes(self, table: HostTable, host: Host, instance: Instance) -> dict[str, str]:
        """What becomes of each of an instance's hints on this host."""
        outcomes = dict.fromkeys(instance.hints, IGNORED)
        for part in self.parts if outcomes else ():
            for name in (hint.name for hint in part.hints):
                if outcomes.get(name) in (IGNORED, HONORED):
                    with part.blame:
                        is_met = part.plugin.meets(name, table, host, instance)
                        outcomes[name] = HONORED if is_met else MISSED
        return outcomes

    def checks(self, table: HostTable, instance: Instance) -> list[tuple[str, Check]]:
        checks: list[tuple[str, Check]] = []
        for part in self.column_filters:
            with part.blame:
                for check in part.plugin.checks(table, instance):
                    checks.append((part.name, check))
        return checks

    def is_steady(self, table: HostTable, instance: Instance) -> bool:
        return all(part.plugin.is_steady(table, instance) for part in self.column_filters)

    def reads_only_room(self, table: HostTable, instances: Iterable[Instance]) -> bool:
        """Whether claims can stop a host that passes only by taking its room."""
        kinds = one_per_flavor(instances)
        return not self.may_veto and all(self.is_steady(table, one) for one in kinds)

    def vetoes(self, host: Host, instance: Instance) -> Iterator[str]:
        """The per-host filters that turn the host down, each asked only when it is reached."""
        for part in self.host_filters:
            with part.blame:
                passes = part.plugin.passes(host, instance)
            if not passes:
                yield part.name

    def shares(self, table: HostTable, rows: Rows, instance: Instance) -> dict[str, Numbers]:
        """What each weigher adds to the score of each of `rows`."""
        shares = {}
        for part, multiplier in self.weighers:
            with part.blame:
                share = part.plugin.weights(table, rows, instance)
            key = part.plugin.multiplier_key
            setting = table.setting(key, multiplier) if key else multiplier
            factor = setting.take(rows) if isinstance(setting, np.ndarray) else setting
            if isinstance(factor, np.ndarray) or factor != 1:
                share = share * factor
            if math.isnan(share[share.argmax()]):  # to argmax, NaN is the largest
                share = np.where(np.isnan(share), np.minimum(factor, 0), share)
            shares[part.name] = share
        return shares

    def reads_extra_spec(self, key: str, table: HostTable) -> bool:
        for part in self.parts:
            with part.blame:
                if part.plugin.reads_extra_spec(key, table):
                    return True
        return False

    def room(self, table: HostTable, demand: Amounts) -> list[Check]:
        with self.driver.blame:
            return list(self.driver.plugin.room(table, demand))

    def favoured(self, table: HostTable, host: Host, instance: Instance) -> Collection[str]:
        """The devices that the first weigher with a view on them would have the instance take."""
        for part, multiplier in self.weighers:
            with part.blame:
                if multiplier > 0 and (paths := part.plugin.favours(table, host, instance)):
                    return paths
        return ()

    def turns(
        self, table: HostTable, rows: Rows, scores: Numbers, lots: Lots, instance: Instance
    ) -> Iterator[int]:
        with self.driver.blame:
            yield from self.driver.plugin.turns(table, rows, scores, lots, instance)

    def _filters_of(self, kind: type[Any]) -> list[Part[Any]]:
        return [part for part in self.filters if isinstance(part.plugin, kind)]


class _Blame:
    """A broken plugin fails the call by name. It is never mistaken for a full cloud."""

    def __init__(self, plugin: str) -> None:
        self._plugin = plugin

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, problem: BaseException | None, __: object) -> None:
        if isinstance(problem, Exception | SystemExit) and not isinstance(problem, InvalidRequest):
            kind = type(problem).__name__
            raise SchedulerError(f"{self._plugin} failed: {kind}: {problem}") from problem
