"""A stack: the filters and weighers that serve an aggregate, ready to run."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from scheduler.engine.columns import Numbers, Rows
from scheduler.engine.host import Host
from scheduler.engine.plugins import (
    Check,
    ColumnFilter,
    ColumnWeigher,
    HostFilter,
    HostView,
    Plugin,
)
from scheduler.engine.table import HostTable
from scheduler.errors import InvalidRequest, SchedulerError
from scheduler.model.amounts import MAX_AMOUNT
from scheduler.model.request import Instance
from scheduler.model.specs import to_number


@dataclass(frozen=True, slots=True)
class Stack:
    filters: tuple[tuple[str, ColumnFilter | HostFilter], ...]
    weighers: tuple[tuple[str, ColumnWeigher, float], ...]

    @property
    def plugins(self) -> list[Plugin]:
        return [*(entry[1] for entry in self.filters), *(entry[1] for entry in self.weighers)]

    def checks(self, table: HostTable, instance: Instance) -> list[tuple[str, Check]]:
        checks: list[tuple[str, Check]] = []
        for name, plugin in self.filters:
            if isinstance(plugin, ColumnFilter):
                with _blame(name):
                    checks += [(name, check) for check in plugin.checks(table, instance)]
        return checks

    def veto(self, host: Host, instance: Instance) -> str | None:
        """The first per-host filter that turns the host down."""
        for name, plugin in self.filters:
            if isinstance(plugin, HostFilter):
                with _blame(name):
                    if not plugin.host_passes(HostView(host), instance):
                        return name
        return None

    def scores(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        scores = np.zeros(len(rows))
        for name, plugin, multiplier in self.weighers if len(rows) else ():
            with _blame(name):
                weights = plugin.weights(table, rows, instance)
            scores += weights * _multipliers(table, rows, plugin.multiplier_key, multiplier)
        return scores


def read_multiplier(values: Iterable[str]) -> float | None:
    """The smallest of these metadata values, or None unless all of them are usable numbers."""
    parts = [to_number(part) for value in values for part in value.split(",")]
    numbers = [part for part in parts if part is not None and abs(part) <= MAX_AMOUNT]
    return min(numbers) if numbers and len(numbers) == len(parts) else None


def _multipliers(table: HostTable, rows: Rows, key: str | None, default: float) -> Numbers | float:
    aggregates = table.policy.aggregates
    overrides = {name: a.metadata[key] for name, a in aggregates.items() if key in a.metadata}
    if not overrides:
        return default

    def multiplier(names: frozenset[str]) -> float:
        found = read_multiplier(overrides[name] for name in names if name in overrides)
        return default if found is None else found

    return table.aggregates().map((key, default), multiplier).take(rows)


@contextlib.contextmanager
def _blame(plugin: str) -> Iterator[None]:
    """A broken plugin fails the call by name. It is never mistaken for a full cloud."""
    try:
        yield
    except InvalidRequest:
        raise
    except Exception as problem:
        raise SchedulerError(f"{plugin} failed: {type(problem).__name__}: {problem}") from problem
