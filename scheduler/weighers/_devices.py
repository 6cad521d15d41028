"""Keeps instances without devices off the hosts that have some, whose CPUs those devices need."""

from scheduler._engine.fleet.columns import Numbers, Rows
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.plugins import ColumnWeigher, of_range
from scheduler._model.request import Instance


class DeviceWeigher(ColumnWeigher):
    # So that it outweighs all the usual weighers together.
    default_multiplier = -1000.0

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        return of_range(table.idle_devices(instance.demand).take(rows))
