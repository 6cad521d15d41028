"""Keeps instances without devices off the hosts that have some, whose CPUs those devices need."""

import numpy as np

from scheduler._engine.fleet.columns import Numbers, Rows
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.plugins import ColumnWeigher, of_range
from scheduler._model.devices import is_device
from scheduler._model.request import Instance


class DeviceWeigher(ColumnWeigher):
    # So that it outweighs all the usual weighers together.
    default_multiplier = -1000.0

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        if any(map(is_device, instance.demand)):
            return np.zeros(len(rows))
        return of_range(table.device_kinds().take(rows))
