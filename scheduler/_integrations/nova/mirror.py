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
from typing import NamedTuple, Self

from oslo_log import log

from scheduler._client import Client, Json
from scheduler._integrations.mirror_client import BATCH, MirrorClient
from scheduler._integrations.nova.cloud import Cloud
from scheduler._integrations.nova.http_clients import ProviderRef, Service
from scheduler.errors import SchedulerError, Unavailable

LOG = log.getLogger(__name__)

# So that a request which waits for a round does not wait for a backlog.
_MOST_IN_A_ROUND = 16
# A build that fails, or a move that ends, frees its room within about this many seconds.
_FOLLOW_UPS_S = (2, 10, 60)

_LONGEST_WAIT_S = 10
# A refusal waits for a poll only if that takes no longer than this.
_QUICK_POLL_S = 1
# A large cloud's lists are slow, and its APIs have other callers. This is a multiple of a poll.
_PAUSE_PER_POLL_TIME = 4
_TICK_S = 0.25
_PAUSE_S = 1


class Poll(NamedTuple):
    providers: list[ProviderRef]
    services: dict[str, Service]
    #: For a sweep: the ids of the active claims on each mirrored host.
    claims: dict[str, list[str]] | None


class RoundResult(NamedTuple):
    #: After a sweep: the trees that may change without a sign.
    to_recheck: set[str]
    has_backlog: bool


class MirrorWriter:
    """Writes what has changed to the ledger, one round at a time.

    It is for one thread. What an outage interrupts is still in `cloud.changed`.
    """

    def __init__(self, cloud: Cloud, client: Client) -> None:
        self.cloud, self._client = cloud, client
        #: How long the last poll took.
        self.poll_seconds = 0.0
        self._names: set[str] = set()
        #: The aggregates and the filters that were last written.
        self._policy: tuple[Json, list[Json]] | None = None
        self._mirror_client = MirrorClient(client, "Placement")

    def load(self) -> None:
        self._apply_poll(self.poll(is_sweep=True))
        self._copy(self.cloud.changed)

    def poll(self, is_sweep: bool) -> Poll:
        """It changes nothing in the cache or the ledger, so another thread may call it."""
        # First, or a host that another gateway adds meanwhile would seem to have gone.
        claims = self._client.get_mirror_state()["claims"] if is_sweep else None
        began = time.monotonic()
        # In a large cloud these take seconds.
        providers, services = self.cloud.placement.providers(), self.cloud.compute.services()
        self.poll_seconds = time.monotonic() - began
        return Poll(providers, services, claims)

    def run_round(
        self, awaited: set[str], due: Iterable[str], poll: Poll | None, wants_aggregates: bool
    ) -> RoundResult:
        """Copy the trees that are `awaited`, and a few of the others that have changed."""
        changed, to_recheck = self.cloud.changed, set[str]()
        changed.update(awaited, due)
        before = set(changed)
        if poll:
            to_recheck = self._apply_poll(poll)
        elif wants_aggregates:
            self.cloud.read_aggregates()
            self._copy_aggregates()
        # A change of zone must not wait behind the backlog, and what a poll found comes next.
        urgent = awaited | (changed - before if wants_aggregates else set())
        backlog = [*(changed - before - urgent), *(before - urgent)]
        if roots := urgent.union(backlog[:_MOST_IN_A_ROUND]):
            self._copy(roots)
        # Another gateway got in between, and what it wrote may be older than what was asked for.
        if again := urgent & changed:
            self._copy(again)
        return RoundResult(to_recheck, has_backlog=len(backlog) > _MOST_IN_A_ROUND)

    def _apply_poll(self, poll: Poll) -> set[str]:
        """A sweep doubts the ledger too, and returns the trees that may change without a sign."""
        cloud, claims = self.cloud, poll.claims
        if claims is not None:
            self._names.update(claims)
            self._policy = None
        cloud.update(poll.providers, poll.services)
        listed = {one.name for one in poll.providers} | {t.name for t in cloud.trees.values()}
        self._mirror_client.delete_hosts(self._names - listed)
        self._names = self._names & listed | cloud.roots.keys()
        cloud.unconfirmed = frozenset(self._names - cloud.roots.keys())
        self._copy_aggregates()
        if claims is None:
            return set()
        cloud.changed.update(root for name, root in cloud.roots.items() if name not in claims)
        return {
            root
            for name, root in cloud.roots.items()
            if claims.get(name) or cloud.consumers_on(root) or cloud.trees[root].is_pool
        }

    def _copy(self, roots: Iterable[str]) -> None:
        cloud, wanted = self.cloud, set(roots)
        if self._policy is None:
            self._copy_aggregates()  # or a new host could be outside its policy
        mirrored = wanted.intersection(cloud.roots.values())
        cloud.changed -= wanted - mirrored
        cloud.changed |= mirrored
        # What a pool has in use is told from the claims of its hosts, so it comes after them.
        pools = {root: tree for root, tree in cloud.trees.items() if tree.is_pool}
        shared = frozenset[str]().union(*(cloud.trees[root].aggregates for root in mirrored))
        touched = [r for r, pool in pools.items() if r in mirrored or pool.aggregates & shared]
        queue = [*(mirrored - pools.keys()), *touched]
        for start in range(0, len(queue), BATCH):
            self._copy_batch(queue[start : start + BATCH])

    def _copy_batch(self, roots: Collection[str]) -> None:
        cloud = self.cloud
        state = self._client.get_mirror_state([cloud.trees[root].name for root in roots])
        cloud.changed.difference_update(roots)
        try:
            hosts = [
                host | {"known_claims": state["claims"].get(host["report"]["name"], [])}
                for host in cloud.read(roots)
            ]
            stale = self._mirror_client.write_hosts(hosts, state["revision"])
        except BaseException:
            cloud.changed.update(roots)
            raise
        cloud.changed.update(map(cloud.roots.__getitem__, stale))

    def _copy_aggregates(self) -> None:
        cloud = self.cloud
        aggregates = cloud.directory.mirrored_aggregates(cloud.trees)
        filters = list(map(cloud.directory.with_node_names, cloud.settings.isolating_filters()))
        if (aggregates, filters) == self._policy:
            return
        self._policy = None
        try:
            self._mirror_client.write_aggregates(aggregates, filters)
        except Unavailable:
            raise
        except SchedulerError as problem:
            # To go on would be to place by a policy that the cloud no longer has.
            raise Unavailable(f"Nova's aggregates cannot be mirrored: {problem}") from None
        self._policy = aggregates, filters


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
    """Says when a writer, which has loaded the cloud, is to poll and to copy."""

    def __init__(self, writer: MirrorWriter) -> None:
        self.cloud = writer.cloud
        self._writer, self._settings = writer, writer.cloud.settings
        #: For the schedule, and for what is asked of the next round and the next poll.
        self._lock = threading.Lock()
        self._schedule = RefreshSchedule()
        self._next_round, self._round_is_wanted = _Round(), threading.Event()
        self._next_poll, self._poll_is_wanted = Future[None](), threading.Event()
        #: The round that takes in the last change to aggregates which Nova has told of.
        self._policy_round: Future[None] | None = None
        self._outage: str | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        stop = threading.Event()
        jobs = self._keep_copying, self._keep_polling
        threads = [threading.Thread(target=job, args=[stop], daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield self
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
            followed, awaited = self._schedule.followed(_MOST_IN_A_ROUND), []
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
