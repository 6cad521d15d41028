"""Runs one probe apart from the others, and remembers what it last reported."""

import math
import threading
import time

from oslo_log import log

from scheduler._model.input.parsing import parse
from scheduler.agent._fragment import Fragment
from scheduler.agent._probe import BaseProbe, ProbeError
from scheduler.errors import InvalidConfig, SchedulerError

LOG = log.getLogger(__name__)

# Lets a probe that enforces the timeout itself kill its command, and say so.
_GRACE_S = 0.2
_LONGEST_CAUSE = 300


class _Look(threading.Thread):
    """A daemon, since a call into a stuck driver can be neither cancelled nor waited for."""

    def __init__(self, name: str, probe: BaseProbe) -> None:
        super().__init__(name=f"probe {name}", daemon=True)
        self._probe = probe
        self._timeout = probe.node.options.probe_timeout
        self.deadline = time.monotonic() + self._timeout + _GRACE_S
        self.outcome: Fragment | BaseException = ProbeError(f"no answer in {self._timeout:g} s")
        self.start()

    def run(self) -> None:
        outcome: Fragment | BaseException
        try:
            outcome = parse(Fragment, self._probe.look(), SchedulerError)
        except BaseException as problem:
            outcome = problem
        # A late answer may describe the machine as it was long ago.
        if time.monotonic() < self.deadline:
            self.outcome = outcome


class Watch:
    def __init__(self, kind: str, probe: BaseProbe, earlier: "list[Watch]") -> None:
        """`earlier` are the watches from before a reload."""
        self.name, self.probe = f"{kind} {probe.label}".strip(), probe
        #: Of the latest look that has ended, or is overdue.
        self.outcome: Fragment | BaseException | None = None
        self._look: _Look | None = None
        self._due = 0.0
        self._failure = ""
        self._file = f"last-{kind} {probe.identity or probe.label}".strip()
        #: Whether `probe.last` is something that it has said.
        self.has_worked = False
        if predecessor := next((watch for watch in earlier if watch._file == self._file), None):
            probe.take_over(predecessor.probe)
            self.has_worked = predecessor.has_worked
            if predecessor._look and predecessor._look.is_alive():
                self._look = predecessor._look
        else:
            try:
                probe.last = probe.node.state.read(self._file, Fragment)
                self.has_worked = probe.node.state.path(self._file).exists()
            except InvalidConfig as problem:
                LOG.warning("What the probe %s last reported is lost: %s", self.name, problem)

    @property
    def fragment(self) -> Fragment:
        """For when the latest look has worked."""
        assert isinstance(self.outcome, Fragment)
        return self.outcome

    def start(self, even_if_early: bool) -> None:
        """Begin a look if one is due, but never while another is under way."""
        self.wait(until=0)
        now = time.monotonic()
        if self._look is None and (even_if_early or now >= self._due):
            self._due = now if self.probe.is_cheap else now + self.probe.node.options.probe_interval
            self._look = _Look(self.name, self.probe)

    def wait(self, until: float = math.inf) -> None:
        """Take the outcome of the look under way, if it ends or falls overdue by then."""
        if look := self._look:
            look.join(max(0, min(until, look.deadline) - time.monotonic()))
            if not look.is_alive():
                self.outcome, self._look = look.outcome, None
            elif time.monotonic() >= look.deadline:
                self.outcome = look.outcome

    def note_success(self, fragment: Fragment) -> None:
        if self._failure:
            LOG.info("The probe %s works again", self.name)
        self._failure = ""
        is_first = self.probe.may_hold_back and not self.has_worked
        self.has_worked = True
        if (outline := fragment.outline()) != self.probe.last or is_first:
            self.probe.last = outline
            try:
                self.probe.node.state.write(self._file, outline)
            except InvalidConfig as problem:
                LOG.info("A restart will forget what the probe %s found: %s", self.name, problem)

    def note_failure(self, cause: str) -> None:
        if cause != self._failure:
            LOG.warning("The probe %s failed: %s", self.name, cause)
        self._failure = cause


def cause_of(problem: BaseException) -> str:
    """In words that fit in a report."""
    is_plain = isinstance(problem, ProbeError | SchedulerError | OSError | ValueError)
    cause = str(problem) if is_plain else f"{type(problem).__name__}: {problem}"
    return " ".join(cause.encode(errors="replace").decode().split())[:_LONGEST_CAUSE]
