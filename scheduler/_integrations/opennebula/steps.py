"""What a VM's lease calls for next. It follows from their states, so a restart loses nothing."""

from datetime import datetime
from typing import Literal

from scheduler._client import Json
from scheduler._integrations.opennebula.objects import Vm

#: All but the first three are OpenNebula's own actions.
Step = Literal[
    "deploy", "wait", "unmark", "stop", "undeploy", "undeploy-hard", "terminate", "terminate-hard"
]

_AT_REST = ("PENDING", "HOLD", "STOPPED", "UNDEPLOYED", "SUSPENDED", "POWEROFF")


def next_step(vm: Vm, lease: Json, now: float, lead_time: float) -> Step | None:
    if lease["state"] in ("ended", "cancelled"):
        if not vm.has_run:
            return "wait"
        can_end = vm.state in (*_AT_REST, "RUNNING", "UNKNOWN") or vm.has_failed
        # A repeat would cancel the one that is under way.
        is_slow = vm.state == "SHUTDOWN" and vm.last_action != "terminate-hard"
        return "terminate-hard" if can_end or is_slow else None
    is_active = lease["state"] == "active"
    is_closing = is_active and _is_closing(lease, now, lead_time)
    if vm.host_id is None:
        was_suspended = vm.state in ("STOPPED", "UNDEPLOYED") and vm.is_marked_suspended
        if not (was_suspended or vm.state in ("PENDING", "HOLD")):
            return None
        return "deploy" if is_active and not is_closing else "wait"
    if is_active and not is_closing:
        return "unmark" if vm.state == "RUNNING" and vm.is_marked_suspended else None
    if is_closing and not lease["owed"]:
        return "terminate" if vm.state == "RUNNING" else None
    return _suspension(vm, is_late=not is_active)


def _is_closing(lease: Json, now: float, lead_time: float) -> bool:
    start, end = (datetime.fromisoformat(lease[key]).timestamp() for key in ("start", "end"))
    return end - now <= min(lead_time, (end - start) / 2)


def _suspension(vm: Vm, is_late: bool) -> Step | None:
    """OpenNebula's `suspend` would keep the host's capacity, which is what is needed back."""
    has_failed_to_stop = vm.state in ("RUNNING", "UNKNOWN") and vm.is_marked_suspended
    is_slow = vm.state == "SHUTDOWN_UNDEPLOY" and vm.last_action != "undeploy-hard"
    if is_late and (has_failed_to_stop or is_slow):
        return "undeploy-hard"
    # The state of a passed-through device cannot be saved.
    if vm.state == "SUSPENDED" or (vm.state == "RUNNING" and not vm.each("TEMPLATE/PCI")):
        return "stop"
    return "undeploy" if vm.state in ("RUNNING", "UNKNOWN", "POWEROFF") else None
