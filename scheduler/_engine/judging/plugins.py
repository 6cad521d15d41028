"""What a filter or a weigher is. Plugins only read and answer.

A stack's options for a plugin are the keyword arguments of its constructor, and are checked
against their annotations.
"""

import abc
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from scheduler._engine.fleet.columns import Mask, Numbers, Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.metadata import Metadata
from scheduler._engine.fleet.table import HostTable
from scheduler._model.amounts import in_units
from scheduler._model.request import Instance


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

    @cached_property
    def metadata(self) -> Metadata:
        return dict(self._host.metadata)


class Plugin:
    #: Glob patterns for the extra specs that it reads. The reply warns of any other.
    extra_spec_keys: ClassVar[tuple[str, ...]] = ()

    def describe_hints(self) -> Iterable[Mapping[str, Any]]:
        """The hints that it acts on, each with a `name`, a `description` and a JSON `schema`."""
        return []

    def honors(self, hint: str, host: HostView, instance: Instance) -> bool:
        """Whether placing on `host` meets one of its hints. For a soft hint it must be defined."""
        return True

    def meets(self, hint: str, table: HostTable, host: Host, instance: Instance) -> bool:
        """`honors`, for a built-in plugin that needs the table."""
        return self.honors(hint, HostView(host), instance)

    def reads_extra_spec(self, key: str, table: HostTable) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self.extra_spec_keys)


class HostFilter(Plugin, abc.ABC):
    """Judges one host at a time. It is asked about the best hosts only, as far down as needed."""

    @abc.abstractmethod
    def host_passes(self, host: HostView, instance: Instance) -> bool: ...


class Check(NamedTuple):
    """One condition, judged for every host at once."""

    passes: Mask
    #: What is wrong with the failing rows, in words that name no host.
    cause: str | Callable[[Rows], str]
    #: What is wrong with one failing host, for an operator, if there is more to say.
    why: Callable[[Host], str] | None = None
    #: Tells it from the other checks of the same plugin.
    subject: str = ""
    #: How far each of these failing rows is from passing, from 0 to 1, if that can be measured.
    shortfall: Callable[[Rows], Numbers] | None = None

    def cause_for(self, rows: Rows) -> str:
        return self.cause if isinstance(self.cause, str) else self.cause(rows)


class ColumnFilter(Plugin, abc.ABC):
    """Judges the whole table."""

    #: Whether it reads only the image, and so also has a say in a rebuild.
    judges_image: ClassVar[bool] = False

    @abc.abstractmethod
    def checks(self, table: HostTable, instance: Instance) -> Iterable[Check]: ...

    def is_steady(self, table: HostTable, instance: Instance) -> bool:
        """Whether its checks hold for the request's others of that flavor, whatever is claimed."""
        return False


class SteadyFilter(ColumnFilter):
    """Reads no claims, and of an instance only its flavor and what the whole request shares."""

    def is_steady(self, table: HostTable, instance: Instance) -> bool:
        return True


class ColumnWeigher(Plugin, abc.ABC):
    #: The aggregate metadata that overrides the stack's multiplier for that aggregate's hosts.
    multiplier_key: ClassVar[str | None] = None
    default_multiplier: ClassVar[float] = 1.0

    @abc.abstractmethod
    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        """A weight from 0 to 1 for each of `rows`, or NaN for one that is to rank worst."""

    def favours(self, table: HostTable, host: Host, instance: Instance) -> Collection[str]:
        """The paths that the instance had best take on the host that was chosen."""
        return ()


class HostWeigher(ColumnWeigher):
    """Weighs one host at a time. The lowest number counts as 0 and the highest as 1."""

    @abc.abstractmethod
    def weigh(self, host: HostView, instance: Instance) -> float: ...

    def weights(self, table: HostTable, rows: Rows, instance: Instance) -> Numbers:
        raw = np.array([float(self.weigh(HostView(table.hosts[row]), instance)) for row in rows])
        if not np.isfinite(raw).all():
            raise ValueError("weigh() must return a finite number")
        return of_range(raw)


def of_range(values: Numbers) -> Numbers:
    """The lowest becomes 0, and the highest 1."""
    # Halved, so that the difference of two huge readings is still finite.
    return of_largest(values / 2 - values.min() / 2)


def of_largest(values: Numbers) -> Numbers:
    largest = values[values.argmax()]  # quicker than max(), which goes through Python
    return values / largest if largest else values
