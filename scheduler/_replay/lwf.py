"""Reads Haizea's Lease Workload Format."""

import math
import re

from scheduler._model.amounts import MAX_AMOUNT, MEMORY_MB, VCPU
from scheduler._replay.markup import Element, read_xml
from scheduler._replay.workload import MAX_SECONDS, Job, NodeSet, Workload

_CLASSES = {"CPU": VCPU, "MEMORY": MEMORY_MB}
_TIME = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]?\d):([0-5]?\d(?:\.\d+)?)")
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def read_lwf(path: str) -> Workload:
    root = read_xml(path)
    if root.tag != "lease-workload":
        root.refuse("must be <lease-workload>")
    site = root.holding("description", "site", "lease-requests").optional("site")
    requests = root.one("lease-requests").each("lease-request")
    jobs = [_job(request, number) for number, request in enumerate(requests, 1)]
    return Workload(jobs, _nodes(site) if site else [])


def _job(request: Element, number: int) -> Job:
    lease = request.holding("lease", "realduration").one("lease")
    lease.holding("nodes", "start", "duration", "software")
    arrival = request.value("arrival", _time)
    duration = lease.one("duration").value("time", _duration)
    real = request.optional("realduration")
    return Job(
        name=lease.attributes.get("id", str(number)),
        arrival=arrival,
        nodes=_nodes(lease),
        duration=duration,
        run_time=min(duration, real.value("time", _duration)) if real else duration,
        start=_start(lease.one("start"), arrival),
        preemptible=lease.value("preemptible", _truth),
    )


def _start(start: Element, arrival: int) -> int | None:
    if start.attributes or start.holding("now", "exact").children[1:]:
        start.refuse('must be empty, or hold either <now/> or <exact time="..."/>')
    if not (exact := start.optional("exact")):
        return arrival if start.optional("now") else None
    if (time := exact.value("time", _time)) < arrival:
        exact.refuse("time: is before the lease's arrival; both count from the trace's zero")
    return time


def _nodes(owner: Element) -> list[NodeSet]:
    sets = []
    for nodes in owner.one("nodes").each("node-set"):
        amounts = {}
        for resource in nodes.each("res"):
            if (name := resource.value("type", _resource_class)) in amounts:
                resource.refuse("type: is in this <node-set> twice")
            amounts[name] = resource.value("amount", _positive)
        sets.append(NodeSet(nodes.value("numnodes", _positive), amounts))
    return sets


def _resource_class(text: str) -> str:
    if not re.fullmatch("[A-Za-z0-9_.-]{1,64}", text):
        raise ValueError("must be a name like CPU or Memory")
    name = re.sub("[.-]", "_", text.upper())
    return _CLASSES.get(name, f"CUSTOM_{name}")


def _positive(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,10}", text) and 1 <= int(text) <= MAX_AMOUNT):
        raise ValueError(f"must be a whole number from 1 to {MAX_AMOUNT}")
    return int(text)


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError("must be true or false")
    return _TRUTHS[text.lower()]


def _time(text: str) -> int:
    if not (found := _TIME.fullmatch(text)):
        raise ValueError("must be HH:MM:SS or DD:HH:MM:SS")
    days, hours, minutes, seconds = map(float, found.groups("0"))
    if (total := math.ceil(((days * 24 + hours) * 60 + minutes) * 60 + seconds)) > MAX_SECONDS:
        raise ValueError(f"must be under {MAX_SECONDS // 86_400} days")
    return total


def _duration(text: str) -> int:
    if not (seconds := _time(text)):
        raise ValueError("must be more than zero")
    return seconds
