"""Keeps the ledger's copy of the cloud current.

One thread does all the copying, in rounds that others may ask for and wait on. Another fetches the
long lists, so that no round waits for those.
"""

import contextlib
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from oslo_log import log

from scheduler._integrations.nova.agenda import Agenda
from scheduler._integrations.nova.copier import MOST_IN_A_ROUND, Copier, Poll
from scheduler._integrations.nova.settings import Settings
from scheduler.errors import SchedulerError, Unavailable

LOG = log.getLogger(__name__)

_LONGEST_WAIT_S = 10
# A refusal waits for a poll only if that takes no longer than this.
_QUICK_POLL_S = 1
# A large cloud's lists are slow, and its APIs have other callers. This is a multiple of a poll.
_REST = 4
_TICK_S = 0.25
_PAUSE_S = 1


@dataclass
class _Round:
    """What has been asked of the next one."""

    roots: set[str] = field(default_factory=set)
    poll: Poll | None = None
    wants_aggregates: bool = False
    done: Future[None] = field(default_factory=Future)


class Mirror:
    def __init__(self, copier: Copier, settings: Settings) -> None:
        self.survey = copier.survey
        self._copier, self._settings = copier, settings
        #: For the agenda, and for what is asked of the next round and the next poll.
        self._lock = threading.Lock()
        self._agenda = Agenda()
        self._next_round, self._round_is_wanted = _Round(), threading.Event()
        self._next_poll, self._poll_is_wanted = Future[None](), threading.Event()
        #: The round that takes in the last change to aggregates which Nova has told of.
        self._policy_round: Future[None] | None = None
        self._outage: str | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()
        jobs = self._keep_copying, self._keep_polling
        threads = [threading.Thread(target=job, args=[stop], daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            for event in (stop, self._round_is_wanted, self._poll_is_wanted):
                event.set()
            for thread in threads:
                thread.join(_PAUSE_S)

    def watch(self, roots: Collection[str], at_once: bool = False) -> None:
        """Nova is at work on these, and may take allocations away with no sign of it."""
        with self._lock:
            self._agenda.follow(roots, time.monotonic())
        if at_once:
            self._ask_for(roots)

    def note_new_aggregates(self) -> None:
        with self._asking() as asked:
            asked.wants_aggregates, self._policy_round = True, asked.done

    def await_aggregates(self) -> None:
        """A boot that follows a change to an aggregate must see it."""
        if self._policy_round and self._policy_round.done() and self._policy_round.exception():
            self.note_new_aggregates()
        try:
            if self._policy_round:
                self._policy_round.result(_LONGEST_WAIT_S)
        except TimeoutError:
            raise Unavailable("Nova's aggregates have changed, and are still being read") from None

    def reread(self, roots: Collection[str]) -> None:
        if roots:
            _wait_for(self._ask_for(roots))

    def catch_up(self, at_any_cost: bool = False) -> None:
        """Read the hosts that were last at work, and poll if that is quick."""
        with self._lock:
            followed, awaited = self._agenda.followed(MOST_IN_A_ROUND), []
            if at_any_cost or self._outage or self._copier.poll_seconds < _QUICK_POLL_S:
                awaited.append(self._next_poll)
                self._poll_is_wanted.set()
        for done in (self._ask_for(followed), *awaited):
            _wait_for(done)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[_Round]:
        with self._lock:
            yield self._next_round
            self._round_is_wanted.set()

    def _ask_for(self, roots: Iterable[str]) -> Future[None]:
        with self._asking() as asked:
            asked.roots.update(roots)
        return asked.done

    def _keep_copying(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._round_is_wanted.wait(_TICK_S)
            with self._lock:
                self._round_is_wanted.clear()
                asked, self._next_round = self._next_round, _Round()
            with self._settling(asked.done):
                self._do(asked)
            if asked.done.exception():
                stop.wait(_PAUSE_S)

    def _do(self, asked: _Round) -> None:
        now = time.monotonic()
        with self._lock:
            due = self._agenda.take_due(now)
        done = self._copier.make_a_round(asked.roots, due, asked.poll, asked.wants_aggregates)
        with self._lock:
            self._agenda.spread(done.doubtful, now, self._settings.sweep_interval)
        if done.has_backlog:
            self._round_is_wanted.set()

    def _keep_polling(self, stop: threading.Event) -> None:
        settings, next_sweep = self._settings, 0.0
        while True:
            self._poll_is_wanted.wait(
                max(settings.poll_interval, _REST * self._copier.poll_seconds)
            )
            with self._lock:
                self._poll_is_wanted.clear()
                done, self._next_poll = self._next_poll, Future()
            if stop.is_set():
                return
            with self._settling(done):
                is_sweep = (began := time.monotonic()) >= next_sweep
                poll = self._copier.poll(is_sweep)
                with self._asking() as asked:
                    asked.poll = poll
                asked.done.result()
                next_sweep = began + settings.sweep_interval if is_sweep else next_sweep
                if self._outage:
                    LOG.info("The mirror is following the cloud again")
                self._outage = None

    @contextlib.contextmanager
    def _settling(self, done: Future[None]) -> Iterator[None]:
        """No failure ends a thread. Those who wait hear of it, and the log does once."""
        try:
            yield
        except Exception as problem:
            if str(problem) != self._outage:
                is_foreseen = isinstance(problem, SchedulerError)
                LOG.error("The mirror is falling behind: %s", problem, exc_info=not is_foreseen)
            self._outage = str(problem)
            done.set_exception(Unavailable(str(problem)))
        else:
            done.set_result(None)


def _wait_for(done: Future[None]) -> None:
    """A slow cloud holds up no request for long. Placement still has the last word."""
    try:
        done.result(_LONGEST_WAIT_S)
    except TimeoutError:
        LOG.warning("Going on without the mirror, which has taken over %d s", _LONGEST_WAIT_S)
