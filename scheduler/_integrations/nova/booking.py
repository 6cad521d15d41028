"""Writes a request's allocations to Placement, all or none, and can take them back."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from scheduler._integrations.nova.placement import (
    ConsumerChanged,
    Contended,
    Held,
    Holdings,
    Placement,
)
from scheduler.errors import Unavailable

#: Calls a function with some arguments, again and again while the outcome is `Unavailable`.
Persist = Callable[..., Any]

_MOST_TRIES = 10


class Booking:
    def __init__(
        self, placement: Placement, new: Mapping[str, Holdings], owner: tuple[str, str]
    ) -> None:
        """`new` is by instance, and `owner` is a project and a user."""
        self._placement, self._new, self._owner = placement, new, owner
        #: Only an instance that is being evacuated has anything, and it keeps that too.
        self._before = {uuid: Held({}, None) for uuid in new}

    def write(self, persist: Persist) -> None:
        """Raises NoRoom."""
        for _ in range(_MOST_TRIES):
            wanted = {uuid: self._wanted(uuid) for uuid in self._new}
            try:
                persist(self._placement.allocate, wanted, *self._owner)
                return
            except ConsumerChanged:
                found = persist(self._read)
                if all(self._is_written(*pair) for pair in found.items()):
                    return  # by an earlier try, whose answer was lost
                self._before = found
            except Contended:
                continue
        raise Unavailable(f"Placement lost {_MOST_TRIES} races to write the allocations")

    def undo(self, persist: Persist) -> None:
        """Safe whatever became of `write`, since it takes back only what it finds written."""
        for _ in range(_MOST_TRIES):
            restored = {
                uuid: found._replace(allocations=self._before[uuid].allocations)
                for uuid, found in persist(self._read).items()
                if self._is_written(uuid, found)
            }
            with contextlib.suppress(ConsumerChanged, Contended):
                if restored:
                    persist(self._placement.allocate, restored, *self._owner)
                return
        raise Unavailable(f"Placement lost {_MOST_TRIES} races to take the allocations back")

    def _wanted(self, uuid: str) -> Held:
        held, generation = self._before[uuid]
        return Held(self._new[uuid] | held, generation)

    def _is_written(self, uuid: str, found: Held) -> bool:
        return found.allocations == self._wanted(uuid).allocations

    def _read(self) -> dict[str, Held]:
        return {uuid: self._placement.held_by(uuid) for uuid in self._new}
