"""Weighers on how busy a host is. A negative multiplier prefers the quiet ones."""

import numpy as np

from scheduler._engine.fleet.attributes import HostAttribute
from scheduler._engine.fleet.columns import Numbers, Rows
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins.base import ColumnWeigher, of_largest, of_range
from scheduler._model.input.parsing import Name, Number
from scheduler._model.request import Instance


class IoOpsWeigher(ColumnWeigher):
    multiplier_key = "io_ops_weight_multiplier"
    default_multiplier = -1.0

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        return of_largest(HostAttribute(table, "num_io_ops").numbers().take(rows).clip(min=0))


class NumInstancesWeigher(ColumnWeigher):
    multiplier_key = "num_instances_weight_multiplier"
    default_multiplier = 0.0

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        return of_range(HostAttribute(table, "num_instances").numbers().take(rows))


class NumericCapabilityWeigher(ColumnWeigher):
    """Weighs by any number that hosts report. One without it has `default`, or else ranks worst."""

    def __init__(self, capability: Name, default: Number | None = None) -> None:
        self._capability = capability
        self._default = np.nan if default is None else default

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        values = HostAttribute(table, self._capability).numbers().take(rows)
        values[np.isnan(values)] = self._default
        known = ~np.isnan(values)
        if known.any():
            values[known] = of_range(values[known])
        return values
