"""A VM's lease: what its template asks for, how it stands, and how the VM leaves its host."""

import math
import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self

from scheduler._client import Json
from scheduler._integrations.opennebula.objects import Unplaceable, Vm, XmlObject
from scheduler._model.input.parsing import suggest
from scheduler._model.lease import seconds_in

#: An owner raises it to ask for another lease.
LEASE_NUMBER = "LEASE_NUMBER"

_ATTRIBUTES = ("LEASE", "HAIZEA")
_KEYS = ("START", "DURATION", "PREEMPTIBLE", "ON_END")
_ENDINGS = ("undeploy", "terminate")
_UNLIMITED_S = 3650 * 86_400

#: `yielding` and `ending` are the last seconds before a preemption, and before the end.
Phase = Literal["unbooked", "waiting", "running", "yielding", "ending", "over"]
Action = Literal["stop", "undeploy", "undeploy-hard", "terminate", "terminate-hard"]

#: The time that a guest has to shut down if it holds nobody up. KVM's driver waits 180 s.
SHUTDOWN_TIMEOUT_S = 300
_REPEAT_S = 60
_JUST_ENDED_S = 600


class VmLeaseSpec(NamedTuple):
    start: str
    duration: int
    preemptible: bool


def asks_for_a_lease(vm: Vm) -> bool:
    return bool(_lease_attributes(vm))


def asks_to_be_terminated(vm: Vm, lease_id: str) -> bool:
    """As its template says today, so an owner can think again. Any doubt means no."""
    wants_another = vm.number(f"USER_TEMPLATE/{LEASE_NUMBER}") > vm.lease_number(lease_id)
    endings = [one.text("ON_END").lower() for one in _lease_attributes(vm)]
    return endings == ["terminate"] and not wants_another


def number_of(vm: Vm) -> int:
    text = vm.text(f"USER_TEMPLATE/{LEASE_NUMBER}") or "1"
    if not re.fullmatch("[0-9]{1,9}", text):
        raise Unplaceable(f"{LEASE_NUMBER} must be a whole number, not {text[:40]!r}")
    return int(text)


def spec_of(vm: Vm, now: float) -> VmLeaseSpec:
    lease, *others = _lease_attributes(vm)
    try:
        if others:
            raise ValueError("is given twice")
        return _parse_spec(lease, now if number_of(vm) > 1 else vm.number("STIME"), now)
    except ValueError as problem:
        raise Unplaceable(f"{lease.xml.tag}: {problem}") from None


def _lease_attributes(vm: Vm) -> list[XmlObject]:
    return [one for name in _ATTRIBUTES for one in vm.each(f"USER_TEMPLATE/{name}")]


def _parse_spec(lease: XmlObject, submitted_at: float, now: float) -> VmLeaseSpec:
    if key := next((one.tag for one in lease.xml if one.tag not in _KEYS), None):
        raise ValueError(f"{key[:40]} is not supported{suggest(key, _KEYS)}")
    start, length, preemptible, ending = (lease.text(key).lower() for key in _KEYS)
    if not length:
        raise ValueError('needs a DURATION, as in [START="now", DURATION="01:00:00"]')
    if preemptible not in ("", "yes", "no"):
        raise ValueError(f"PREEMPTIBLE must be yes or no, not {preemptible[:40]!r}")
    if ending not in ("", *_ENDINGS):
        raise ValueError(f"ON_END must be undeploy or terminate, not {ending[:40]!r}")
    duration = _UNLIMITED_S if length == "unlimited" else _seconds(length, "DURATION")
    if not duration:
        raise ValueError("DURATION must be more than zero")
    is_preemptible = preemptible == "yes"
    if start in ("", "now", "best_effort", "best-effort"):
        return VmLeaseSpec(start.replace("_", "-") or "now", duration, is_preemptible)
    if start[0] == "+":
        begins = submitted_at + _seconds(start[1:], "START, after its +,")
    else:
        begins = _start_time(start)
    if begins + duration <= now:
        raise ValueError("its time has passed")
    if begins <= now + 1:  # like any reservation that starts late, it keeps its end
        return VmLeaseSpec("now", int(begins + duration - now), is_preemptible)
    return VmLeaseSpec(datetime.fromtimestamp(begins, UTC).isoformat(), duration, is_preemptible)


def _seconds(text: str, key: str) -> int:
    clock = re.fullmatch(r"(?:([0-9]+):)?([0-9]+):([0-9]+):([0-9.]+)", text)
    try:
        return seconds_in("{}d{}h{}m{}s".format(*clock.groups("0")) if clock else text)
    except ValueError:
        cause = f"must be like 01:30:00 or 90m, and under 100 years, not {text[:40]!r}"
        raise ValueError(f"{key} {cause}") from None


def _start_time(text: str) -> float:
    try:
        # With no zone it is local time, as in Haizea.
        return datetime.fromisoformat(text.upper()).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"START must be now, best_effort, +01:30:00 or 2030-01-31 09:00:00, not {text[:40]!r}"
        ) from None


class LeaseNote(NamedTuple):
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
            return cls(found[1], _timestamp(found[2]) if found[2] else None, bool(found[3]))
        except (ValueError, OverflowError):
            return None

    @property
    def text(self) -> str:
        if self.is_over:
            return f"{self.lease_id} is over"
        if self.end is None:
            return self.lease_id
        return f"{self.lease_id} until {datetime.fromtimestamp(self.end, UTC).isoformat()}"


def current_id(vm: Vm) -> str:
    """That of the lease in its note, or else of the one that its template asks for."""
    note = LeaseNote.of(vm)
    return note.lease_id if note else vm.lease_id(vm.number(f"USER_TEMPLATE/{LEASE_NUMBER}"))


def phase_of(vm: Vm, lease: Json | None, now: float, lead_time: float) -> Phase:
    if not lease:
        note = LeaseNote.of(vm)
        return "over" if note and (note.is_over or (note.end or math.inf) <= now) else "unbooked"
    if lease["state"] != "active":
        return "over" if lease["state"] in ("ended", "cancelled") else "waiting"
    start, end = _timestamp(lease["start"]), end_of(lease)
    if end - now > min(lead_time, (end - start) / 2):
        return "running"
    return "yielding" if lease["owed"] else "ending"


def note_for(vm: Vm, lease: Json, phase: Phase) -> LeaseNote:
    """For a live lease."""
    old = LeaseNote.of(vm)
    end = old.end if old and old.lease_id == lease["id"] else None
    if phase == "running" and (end or 0) < end_of(lease):
        end = end_of(lease)
    return LeaseNote(lease["id"], end)


def is_past(vm: Vm, lease: Json) -> bool:
    """Whether the VM is past this lease, which a restored ledger may have brought back."""
    note, number = LeaseNote.of(vm), vm.lease_number(lease["id"])
    return note is not None and (vm.lease_number(note.lease_id), note.is_over) > (number, False)


def may_terminate(vm: Vm, lease: Json | None, phase: Phase, now: float) -> bool:
    """A lease that ends in any way but the expected one leaves the disks, whatever ON_END says."""
    note = LeaseNote.of(vm)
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
        self, vm: Vm, phase: Phase, now: float, timeout: float, terminates: bool
    ) -> Action | None:
        action = self._choose(vm, phase, now, timeout, terminates)
        return action if action and now - self._last.get(action, -math.inf) >= _REPEAT_S else None

    def record(self, action: Action, now: float) -> None:
        self._first.setdefault(action, now)
        self._last[action] = now

    def _choose(
        self, vm: Vm, phase: Phase, now: float, timeout: float, terminates: bool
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
        if was_asked and phase in ("waiting", "over") and now >= self._first[shut_down] + timeout:
            return force
        return None if vm.state == under_way else shut_down


_UNDEPLOYING: tuple[Action, Action, str] = "undeploy", "undeploy-hard", "SHUTDOWN_UNDEPLOY"
_TERMINATING: tuple[Action, Action, str] = "terminate", "terminate-hard", "SHUTDOWN"


def end_of(lease: Json) -> float:
    return _timestamp(lease["end"]) if lease["end"] else math.inf


def _timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
