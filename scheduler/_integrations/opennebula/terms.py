"""The lease that a VM's template asks for."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

from scheduler._integrations.opennebula.objects import Object, Unfit, Vm
from scheduler._model.durations import seconds_in
from scheduler._model.input.parsing import suggest

#: An owner raises it to ask for another lease.
NUMBER = "LEASE_NUMBER"

_ATTRIBUTES = ("LEASE", "HAIZEA")
_KEYS = ("START", "DURATION", "PREEMPTIBLE", "ON_END")
_ENDINGS = ("undeploy", "terminate")
_UNLIMITED_S = 3650 * 86_400


class Terms(NamedTuple):
    start: str
    duration: int
    preemptible: bool


def asks_for_a_lease(vm: Vm) -> bool:
    return bool(_written(vm))


def asks_to_be_terminated(vm: Vm, lease_id: str) -> bool:
    """As its template says today, so an owner can think again. Any doubt means no."""
    wants_another = vm.number(f"USER_TEMPLATE/{NUMBER}") > vm.lease_number(lease_id)
    endings = [one.text("ON_END").lower() for one in _written(vm)]
    return endings == ["terminate"] and not wants_another


def number_of(vm: Vm) -> int:
    text = vm.text(f"USER_TEMPLATE/{NUMBER}") or "1"
    if not re.fullmatch("[0-9]{1,9}", text):
        raise Unfit(f"{NUMBER} must be a whole number, not {text[:40]!r}")
    return int(text)


def terms_of(vm: Vm, now: float) -> Terms:
    lease, *others = _written(vm)
    try:
        if others:
            raise ValueError("is given twice")
        return _read(lease, now if number_of(vm) > 1 else vm.number("STIME"), now)
    except ValueError as problem:
        raise Unfit(f"{lease.xml.tag}: {problem}") from None


def _written(vm: Vm) -> list[Object]:
    return [one for name in _ATTRIBUTES for one in vm.each(f"USER_TEMPLATE/{name}")]


def _read(lease: Object, submitted_at: float, now: float) -> Terms:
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
    if start in ("", "now", "best_effort", "best-effort"):
        return Terms(start.replace("_", "-") or "now", duration, preemptible == "yes")
    begins = (
        submitted_at + _seconds(start[1:], "START, after its +,")
        if start[0] == "+"
        else _moment(start)
    )
    if begins + duration <= now:
        raise ValueError("its time has passed")
    if begins <= now + 1:  # like any reservation that starts late, it keeps its end
        return Terms("now", int(begins + duration - now), preemptible == "yes")
    return Terms(datetime.fromtimestamp(begins, UTC).isoformat(), duration, preemptible == "yes")


def _seconds(text: str, key: str) -> int:
    clock = re.fullmatch(r"(?:([0-9]+):)?([0-9]+):([0-9]+):([0-9.]+)", text)
    try:
        return seconds_in("{}d{}h{}m{}s".format(*clock.groups("0")) if clock else text)
    except ValueError:
        cause = f"must be like 01:30:00 or 90m, and under 100 years, not {text[:40]!r}"
        raise ValueError(f"{key} {cause}") from None


def _moment(text: str) -> float:
    try:
        # With no zone it is local time, as in Haizea.
        return datetime.fromisoformat(text.upper()).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"START must be now, best_effort, +01:30:00 or 2030-01-31 09:00:00, not {text[:40]!r}"
        ) from None
