"""What a filter or a weigher is. Plugins only read and answer.

A stack's options for a plugin are the keyword arguments of its constructor.
"""

import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from scheduler.engine.columns import Mask, Numbers, Rows
from scheduler.engine.host import Host
from scheduler.engine.table import HostTable
from scheduler.model.amounts import in_units
from scheduler.model.request import Instance


class HostView:
    """A host as a per-host plugin sees it: copies, so that no plugin can alter the host."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.name = host.name

    @cached_property
    def instances(self) -> frozenset[str]:
        return frozenset(self._host.instances)

    @cached_property
    def capabilities(self) -> Mapping[str, Any]:
        return self._host.capabilities()

    @cached_property
    def free(self) -> Mapping[str, float]:
        return in_units(self._host.free_amounts())

    @cached_property
    def topology(self) -> Mapping[str, str]:
        return dict(self._host.topology)


class Plugin:
    #: The hints that it acts on. The reply calls any other hint ignored.
    hint_names: ClassVar[tuple[str, ...]] = ()
    #: Glob patterns for the extra specs that it reads. The reply warns of any other.
    extra_spec_keys: ClassVar[tuple[str, ...]] = ()

    def reads_extra_spec(self, key: str, table: HostTable) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self.extra_spec_keys)


class HostFilter(Plugin, abc.ABC):
    """Judges one host at a time. It is asked about the best hosts only, as far down as needed."""

    @abc.abstractmethod
    def host_passes(self, host: HostView, instance: Instance) -> bool: ...


@dataclass(frozen=True, slots=True)
class Check:
    """One condition, judged for every host at once."""

    passes: Mask
    #: What is wrong with these failing rows, in words that name no host.
    cause: Callable[[Rows], str]
    #: What is wrong with one failing host, for an operator.
    why: Callable[[Host], str]


class ColumnFilter(Plugin, abc.ABC):
    """Judges the whole table."""

    @abc.abstractmethod
    def checks(self, table: HostTable, instance: Instance) -> Iterable[Check]: ...


class ColumnWeigher(Plugin, abc.ABC):
    #: The aggregate metadata that overrides the stack's multiplier for that aggregate's hosts.
    multiplier_key: ClassVar[str | None] = None

    @abc.abstractmethod
    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        """A weight from 0 to 1 for each of `rows`."""


class HostWeigher(ColumnWeigher):
    """Weighs one host at a time. The lowest number counts as 0 and the highest as 1."""

    @abc.abstractmethod
    def weigh(self, host: HostView, instance: Instance) -> float: ...

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        raw = np.array([float(self.weigh(HostView(table.hosts[row]), instance)) for row in rows])
        if not np.isfinite(raw).all():
            raise ValueError("weigh() must return a finite number")
        spread = np.ptp(raw)
        return (raw - raw.min()) / spread if spread else np.zeros_like(raw)
