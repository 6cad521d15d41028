"""Keeps the ledger's copy of the cloud current.

One thread does all the copying, in rounds that others may ask for and wait on. Another fetches the
long lists, so that no round waits for those.
"""

import contextlib
import heapq
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from oslo_log import log

from scheduler._integrations.nova.mirror_writer import MOST_IN_A_ROUND, MirrorWriter, Poll
from scheduler._integrations.nova.settings import Settings
from scheduler.errors import SchedulerError, Unavailable

LOG = log.getLogger(__name__)

# A build that fails, or a move that ends, frees its room within about this many seconds.
_FOLLOW_UPS_S = (2, 10, 60)

_LONGEST_WAIT_S = 10
# A refusal waits for a poll only if that takes no longer than this.
_QUICK_POLL_S = 1
# A large cloud's lists are slow, and its APIs have other callers. This is a multiple of a poll.
_PAUSE_PER_POLL_TIME = 4
_TICK_S = 0.25
_PAUSE_S = 1


class RefreshSchedule:
    """When to read which host again, although nothing says that it has changed."""

    def __init__(self) -> None:
        self._looks: list[tuple[float, str]] = []
        #: The time of each followed host's last look. The one most lately followed comes last.
        self._followed: dict[str, float] = {}

    def follow(self, roots: Iterable[str], now: float) -> None:
        for root in roots:
            self._followed.pop(root, None)
            self._followed[root] = now + _FOLLOW_UPS_S[-1]
            for wait in _FOLLOW_UPS_S:
                heapq.heappush(self._looks, (now + wait, root))

    def spread(self, roots: Collection[str], now: float, span: float) -> None:
        # In the same order each time, so that no host waits much longer than the span.
        for turn, root in enumerate(sorted(roots), 1):
            heapq.heappush(self._looks, (now + span * turn / len(roots), root))

    def followed(self, most: int) -> list[str]:
        return list(self._followed)[-most:]

    def take_due(self, now: float) -> set[str]:
        due = set()
        while self._looks and self._looks[0][0] <= now:
            due.add(root := heapq.heappop(self._looks)[1])
            if self._followed.get(root, now) <= now:
                self._followed.pop(root, None)
        return due


@dataclass
class _Round:
    """What has been asked of the next one."""

    roots: set[str] = field(default_factory=set)
    poll: Poll | None = None
    wants_aggregates: bool = False
    done: Future[None] = field(default_factory=Future)


class MirrorLoop:
    def __init__(self, writer: MirrorWriter, settings: Settings) -> None:
        self.cache = writer.cache
        self._writer, self._settings = writer, settings
        #: For the schedule, and for what is asked of the next round and the next poll.
        self._lock = threading.Lock()
        self._schedule = RefreshSchedule()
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
            self._schedule.follow(roots, time.monotonic())
        if at_once:
            self._ask_for(roots)

    def note_new_aggregates(self) -> None:
        with self._next_round_locked() as asked:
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

    def catch_up(self, always_poll: bool = False) -> None:
        """Read the hosts that were last at work, and poll if that is quick."""
        with self._lock:
            followed, awaited = self._schedule.followed(MOST_IN_A_ROUND), []
            if always_poll or self._outage or self._writer.poll_seconds < _QUICK_POLL_S:
                awaited.append(self._next_poll)
                self._poll_is_wanted.set()
        for done in (self._ask_for(followed), *awaited):
            _wait_for(done)

    @contextlib.contextmanager
    def _next_round_locked(self) -> Iterator[_Round]:
        with self._lock:
            yield self._next_round
            self._round_is_wanted.set()

    def _ask_for(self, roots: Iterable[str]) -> Future[None]:
        with self._next_round_locked() as asked:
            asked.roots.update(roots)
        return asked.done

    def _keep_copying(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._round_is_wanted.wait(_TICK_S)
            with self._lock:
                self._round_is_wanted.clear()
                asked, self._next_round = self._next_round, _Round()
            with self._completing(asked.done):
                self._run_round(asked)
            if asked.done.exception():
                stop.wait(_PAUSE_S)

    def _run_round(self, asked: _Round) -> None:
        now = time.monotonic()
        with self._lock:
            due = self._schedule.take_due(now)
        done = self._writer.run_round(asked.roots, due, asked.poll, asked.wants_aggregates)
        with self._lock:
            self._schedule.spread(done.to_recheck, now, self._settings.sweep_interval)
        if done.has_backlog:
            self._round_is_wanted.set()

    def _keep_polling(self, stop: threading.Event) -> None:
        settings, next_sweep = self._settings, 0.0
        while True:
            self._poll_is_wanted.wait(
                max(settings.poll_interval, _PAUSE_PER_POLL_TIME * self._writer.poll_seconds)
            )
            with self._lock:
                self._poll_is_wanted.clear()
                done, self._next_poll = self._next_poll, Future()
            if stop.is_set():
                return
            with self._completing(done):
                is_sweep = (began := time.monotonic()) >= next_sweep
                poll = self._writer.poll(is_sweep)
                with self._next_round_locked() as asked:
                    asked.poll = poll
                asked.done.result()
                next_sweep = began + settings.sweep_interval if is_sweep else next_sweep
                if self._outage:
                    LOG.info("The mirror is following the cloud again")
                self._outage = None

    @contextlib.contextmanager
    def _completing(self, done: Future[None]) -> Iterator[None]:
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
