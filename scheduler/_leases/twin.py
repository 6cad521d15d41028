"""A second table of the same hosts, in the same rows, that catches up when it is read."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._model.mirror import Mirror
from scheduler._model.policy import Policy
from scheduler._model.records import HostRecord
from scheduler._model.report import Provider

P = TypeVar("P", bound=Provider)


class Twin:
    def __init__(
        self, source: HostTable, record_of: Callable[[Host], HostRecord], without: set[str]
    ) -> None:
        """`without` names the sections of the policy to leave out."""
        self._source, self._record_of, self._without = source, record_of, without
        self._table = HostTable(source.countable, source.hierarchy)
        self._policy: Policy | None = None
        #: The hosts whose descriptions have changed.
        self.stale: set[str] = set()

    def table(self) -> HostTable:
        source, table = self._source, self._table
        if self._policy is not source.policy:
            self._policy = source.policy
            table.set_policy(source.policy.model_copy(update={key: {} for key in self._without}))
        changed = [source.hosts[source.row_named(name)] for name in self.stale if table.get(name)]
        for host in (*changed, *source.hosts[len(table.hosts) :]):
            table.describe(self._record_of(host))
        self.stale.clear()
        if "disabled" not in self._without:
            table.unheard = source.unheard
        return table


def over_time(source: HostTable) -> Twin:
    """For any window. Holds keep others off private hosts there, for as long as they last."""
    return Twin(source, _without_leased_instances, {"private"})


def at_best(source: HostTable) -> Twin:
    """Every host empty, sound and in service."""
    return Twin(source, _pristine, {"private", "disabled"})


def _without_leased_instances(host: Host) -> HostRecord:
    """Their claims say how long they stay, which a report's list does not."""
    record, leased = host.record, {c.instance_uuid for c in host.claims.values() if c.within}
    if not (leased and record.report and record.report.instances):
        return record
    others = tuple(uuid for uuid in record.report.instances if uuid not in leased)
    return replace(record, report=record.report.model_copy(update={"instances": others}))


def _pristine(host: Host) -> HostRecord:
    record = host.record
    declared, report, mirrored = (
        one and _unused(one).model_copy(update={"instances": None})
        for one in (record.declared, record.report, record.mirror.report if record.mirror else None)
    )
    copied = Mirror(mirrored) if mirrored else None
    return HostRecord(record.name, declared, report, counted=record.counted, mirror=copied)


def _unused(provider: P) -> P:
    children = tuple(map(_unused, provider.children))
    return provider.model_copy(update={"used": {}, "fault": "", "children": children})
