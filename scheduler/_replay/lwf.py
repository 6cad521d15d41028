"""Reads Haizea's Lease Workload Format, which is XML."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar
from xml.parsers import expat

from scheduler._model.amounts import MAX_AMOUNT, MEMORY_MB, VCPU
from scheduler._model.input.parsing import suggest
from scheduler._replay.lease_workload import MAX_SECONDS, Job, NodeSet, Workload
from scheduler._replay.request_traces import read_text
from scheduler.errors import InvalidRequest

_CLASSES = {"CPU": VCPU, "MEMORY": MEMORY_MB}
_TIME = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]?\d):([0-5]?\d(?:\.\d+)?)")
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Element:
    """An XML element that knows its line, which ElementTree's do not."""

    tag: str
    attributes: dict[str, str]
    #: Its file and line.
    where: str
    children: list["_Element"] = field(default_factory=list)
    text: list[str] = field(default_factory=list)

    def refuse(self, problem: str) -> NoReturn:
        raise InvalidRequest(f"{self.where}: <{self.tag}>: {problem}") from None

    def allow_only(self, *tags: str) -> "_Element":
        """Itself, if it holds nothing else: a misspelt element must not pass for an absent one."""
        if "".join(self.text).strip():
            self.refuse("must not hold text")
        for child in self.children:
            if child.tag not in tags:
                child.refuse(f"does not belong in <{self.tag}>{suggest(child.tag, tags)}")
        return self

    def each(self, tag: str) -> list["_Element"]:
        """Its children, which must be one or more of this kind."""
        return self.allow_only(tag).children or self.refuse(f"has no <{tag}>")

    def optional(self, tag: str) -> "_Element | None":
        found = [child for child in self.children if child.tag == tag]
        if found[1:]:
            found[1].refuse(f"is in <{self.tag}> twice")
        return found[0] if found else None

    def one(self, tag: str) -> "_Element":
        return self.optional(tag) or self.refuse(f"has no <{tag}>")

    def value(self, name: str, read: Callable[[str], T]) -> T:
        """An attribute. The ValueError of `read` says what it must be."""
        if name not in self.attributes:
            self.refuse(f"needs the attribute {name!r}")
        text = self.attributes[name].strip()
        try:
            return read(text)
        except ValueError as problem:
            self.refuse(f"{name}: {problem}, not {text[:40]!r}")


def _read_xml(path: str) -> _Element:
    text, parser = read_text(path), expat.ParserCreate()
    # XML allows nothing before its declaration, but editors leave blank lines there.
    blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
    opened = [_Element("", {}, path)]

    def here() -> str:
        return f"{path}: line {blank_lines + parser.CurrentLineNumber}"

    def enter(tag: str, attributes: dict[str, str]) -> None:
        element = _Element(tag, attributes, here())
        opened[-1].children.append(element)
        opened.append(element)

    def refuse_doctype(*_: object) -> None:
        raise InvalidRequest(f"{here()}: a DOCTYPE is not allowed, as it can define entities")

    parser.StartElementHandler = enter
    parser.EndElementHandler = lambda _: opened.pop()
    parser.CharacterDataHandler = lambda piece: opened[-1].text.append(piece)
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as problem:
        raise InvalidRequest(f"{here()}: is not XML: {expat.ErrorString(problem.code)}") from None
    return opened[0].children[0]


def read_lwf(path: str) -> Workload:
    root = _read_xml(path)
    if root.tag != "lease-workload":
        root.refuse("must be <lease-workload>")
    site = root.allow_only("description", "site", "lease-requests").optional("site")
    requests = root.one("lease-requests").each("lease-request")
    jobs = [_job(request, number) for number, request in enumerate(requests, 1)]
    return Workload(jobs, _nodes(site) if site else [])


def _job(request: _Element, number: int) -> Job:
    lease = request.allow_only("lease", "realduration").one("lease")
    lease.allow_only("nodes", "start", "duration", "software")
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
        preemptible=lease.value("preemptible", _boolean),
    )


def _start(start: _Element, arrival: int) -> int | None:
    if start.attributes or start.allow_only("now", "exact").children[1:]:
        start.refuse('must be empty, or hold either <now/> or <exact time="..."/>')
    if not (exact := start.optional("exact")):
        return arrival if start.optional("now") else None
    if (time := exact.value("time", _time)) < arrival:
        exact.refuse("time: is before the lease's arrival; both count from the trace's zero")
    return time


def _nodes(owner: _Element) -> list[NodeSet]:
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


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("must be true or false")
    return _BOOLEANS[text.lower()]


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
