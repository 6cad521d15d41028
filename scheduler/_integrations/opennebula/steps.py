"""Where a VM stands with its lease, and how it is taken off its host without loss."""

import math
import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self

from scheduler._client import Json
from scheduler._integrations.opennebula.objects import Vm
from scheduler._integrations.opennebula.terms import asks_to_be_terminated

#: `yielding` and `ending` are the last seconds before a preemption, and before the end.
Phase = Literal["unbooked", "waiting", "running", "yielding", "ending", "over"]
Action = Literal["stop", "undeploy", "undeploy-hard", "terminate", "terminate-hard"]

#: The time that a guest has to shut down if it holds nobody up. KVM's driver waits 180 s.
PATIENCE_S = 300
_REPEAT_S = 60
_JUST_ENDED_S = 600


class Note(NamedTuple):
    """A VM's last lease, as kept in its template: a ledger forgets leases, and may be restored."""

    lease_id: str
    #: The latest end that the VM has run towards.
    end: float | None = None
    #: The VM has been seen off its host since the lease ended.
    is_over: bool = False

    @classmethod
    def of(cls, vm: Vm) -> Self | None:
        text = vm.text(f"USER_TEMPLATE/{vm.NOTE}")
        found = re.fullmatch(r"(\S+)(?: until (\S+)|( is over))?", text)
        # A template can be copied from another VM.
        if not (found and vm.lease_number(found[1])):
            return None
        try:
            return cls(found[1], _moment(found[2]) if found[2] else None, bool(found[3]))
        except (ValueError, OverflowError):
            return None

    @property
    def text(self) -> str:
        if self.is_over:
            return f"{self.lease_id} is over"
        if self.end is None:
            return self.lease_id
        return f"{self.lease_id} until {datetime.fromtimestamp(self.end, UTC).isoformat()}"


def phase_of(vm: Vm, lease: Json | None, now: float, lead_time: float) -> Phase:
    if not lease:
        note = Note.of(vm)
        return "over" if note and (note.is_over or (note.end or math.inf) <= now) else "unbooked"
    if lease["state"] != "active":
        return "over" if lease["state"] in ("ended", "cancelled") else "waiting"
    start, end = _moment(lease["start"]), end_of(lease)
    if end - now > min(lead_time, (end - start) / 2):
        return "running"
    return "yielding" if lease["owed"] else "ending"


def note_for(vm: Vm, lease: Json, phase: Phase) -> Note:
    """For a live lease."""
    old = Note.of(vm)
    end = old.end if old and old.lease_id == lease["id"] else None
    if phase == "running" and (end or 0) < end_of(lease):
        end = end_of(lease)
    return Note(lease["id"], end)


def has_moved_on(vm: Vm, lease: Json) -> bool:
    """Whether the VM is past this lease, which a restored ledger may have brought back."""
    note, number = Note.of(vm), vm.lease_number(lease["id"])
    return note is not None and (vm.lease_number(note.lease_id), note.is_over) > (number, False)


def may_terminate(vm: Vm, lease: Json | None, phase: Phase, now: float) -> bool:
    """A lease that ends in any way but the expected one leaves the disks, whatever ON_END says."""
    note = Note.of(vm)
    if not (lease and note and note.end and phase in ("ending", "over")):
        return False
    # The end is earlier than noted if the lease was cut off, or the ledger has lost an extension.
    has_run_out = note.lease_id == lease["id"] and note.end <= end_of(lease) < math.inf
    return (
        has_run_out
        and now < end_of(lease) + _JUST_ENDED_S
        # Only the gateway's own deployment is inside the lease.
        and vm.instance in lease["instances"]
        and asks_to_be_terminated(vm, lease["id"])
        # The mark outlasts a lock, which is lifted to undeploy the VM.
        and not (vm.is_locked or vm.is_marked)
    )


class Eviction:
    """What has been tried to get one VM off its host."""

    def __init__(self) -> None:
        self.was_locked = False
        self._first: dict[Action, float] = {}
        self._last: dict[Action, float] = {}

    def next_action(
        self, vm: Vm, phase: Phase, now: float, patience: float, terminates: bool
    ) -> Action | None:
        action = self._choose(vm, phase, now, patience, terminates)
        return action if action and now - self._last.get(action, -math.inf) >= _REPEAT_S else None

    def record(self, action: Action, now: float) -> None:
        self._first.setdefault(action, now)
        self._last[action] = now

    def _choose(
        self, vm: Vm, phase: Phase, now: float, patience: float, terminates: bool
    ) -> Action | None:
        shut_down, force, under_way = _TERMINATING if terminates else _UNDEPLOYING
        if vm.state == "SUSPENDED" and not terminates:
            return "stop"  # it keeps its saved memory
        if vm.state in ("SUSPENDED", "POWEROFF"):
            return shut_down
        if vm.state == under_way:
            self._first.setdefault(shut_down, now)
            if vm.last_action == force:
                return None  # a repeat would cancel it
        elif vm.state not in ("RUNNING", "UNKNOWN"):
            return None
        was_asked, is_to_resume = shut_down in self._first, phase in ("yielding", "waiting")
        # The state of a passed-through device cannot be saved. `suspend` would keep the room.
        can_be_saved = vm.state == "RUNNING" and not (vm.each("TEMPLATE/PCI") or terminates)
        if can_be_saved and "stop" not in self._first and (is_to_resume or was_asked):
            return "stop"
        if was_asked and phase in ("waiting", "over") and now >= self._first[shut_down] + patience:
            return force
        return None if vm.state == under_way else shut_down


_UNDEPLOYING: tuple[Action, Action, str] = "undeploy", "undeploy-hard", "SHUTDOWN_UNDEPLOY"
_TERMINATING: tuple[Action, Action, str] = "terminate", "terminate-hard", "SHUTDOWN"


def end_of(lease: Json) -> float:
    return _moment(lease["end"]) if lease["end"] else math.inf


def _moment(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
