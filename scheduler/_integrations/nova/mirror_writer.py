"""Writes what has changed in the cloud's cache to the ledger, one round at a time."""

import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from scheduler._client import Client, Json
from scheduler._integrations.mirror_client import BATCH, MirrorClient
from scheduler._integrations.nova.cloud import CloudCache, Listings
from scheduler.errors import SchedulerError, Unavailable

# So that a request which waits for a round does not wait for a backlog.
MOST_IN_A_ROUND = 16


class Poll(NamedTuple):
    lists: Listings
    #: For a sweep: the ids of the active claims on each mirrored host.
    claims: dict[str, list[str]] | None


class RoundResult(NamedTuple):
    #: After a sweep: the trees that may change without a sign.
    to_recheck: set[str]
    has_backlog: bool


class MirrorWriter:
    """For one thread. What an outage interrupts is still in `cache.changed`."""

    def __init__(self, cache: CloudCache, client: Client) -> None:
        self.cache, self._client = cache, client
        #: How long the last poll took.
        self.poll_seconds = 0.0
        self._names: set[str] = set()
        #: The aggregates and the filters that were last written.
        self._policy: tuple[Json, list[Json]] | None = None
        self._mirror_client = MirrorClient(client, "Placement")

    def load(self) -> None:
        self._apply_poll(self.poll(is_sweep=True))
        self._copy(self.cache.changed)

    def poll(self, is_sweep: bool) -> Poll:
        """It changes nothing in the cache or the ledger, so another thread may call it."""
        # First, or a host that another gateway adds meanwhile would seem to have gone.
        claims = self._client.get_mirror_state()["claims"] if is_sweep else None
        began = time.monotonic()
        lists = self.cache.fetch_lists()
        self.poll_seconds = time.monotonic() - began
        return Poll(lists, claims)

    def run_round(
        self, awaited: set[str], due: Iterable[str], poll: Poll | None, wants_aggregates: bool
    ) -> RoundResult:
        """Copy the trees that are `awaited`, and a few of the others that have changed."""
        changed, to_recheck = self.cache.changed, set[str]()
        changed.update(awaited, due)
        before = set(changed)
        if poll:
            to_recheck = self._apply_poll(poll)
        elif wants_aggregates:
            self.cache.read_aggregates()
            self._copy_aggregates()
        # A change of zone must not wait behind the backlog, and what a poll found comes next.
        urgent = awaited | (changed - before if wants_aggregates else set())
        backlog = [*(changed - before - urgent), *(before - urgent)]
        if roots := urgent.union(backlog[:MOST_IN_A_ROUND]):
            self._copy(roots)
        # Another gateway got in between, and what it wrote may be older than what was asked for.
        if again := urgent & changed:
            self._copy(again)
        return RoundResult(to_recheck, has_backlog=len(backlog) > MOST_IN_A_ROUND)

    def _apply_poll(self, poll: Poll) -> set[str]:
        """A sweep doubts the ledger too, and returns the trees that may change without a sign."""
        cache, (lists, claims) = self.cache, poll
        if claims is not None:
            self._names.update(claims)
            self._policy = None
        cache.update(lists)
        listed = {one.name for one in lists.providers} | {t.name for t in cache.trees.values()}
        self._mirror_client.delete_hosts(self._names - listed)
        self._names = self._names & listed | cache.roots.keys()
        cache.unconfirmed = frozenset(self._names - cache.roots.keys())
        self._copy_aggregates()
        if claims is None:
            return set()
        cache.changed.update(root for name, root in cache.roots.items() if name not in claims)
        return {
            root
            for name, root in cache.roots.items()
            if claims.get(name) or cache.consumers_on(root) or cache.trees[root].is_pool
        }

    def _copy(self, roots: Iterable[str]) -> None:
        cache, wanted = self.cache, set(roots)
        if self._policy is None:
            self._copy_aggregates()  # or a new host could be outside its policy
        mirrored = wanted.intersection(cache.roots.values())
        cache.changed -= wanted - mirrored
        cache.changed |= mirrored
        # What a pool has in use is told from the claims of its hosts, so it comes after them.
        pools = {root: tree for root, tree in cache.trees.items() if tree.is_pool}
        shared = frozenset[str]().union(*(cache.trees[root].aggregates for root in mirrored))
        touched = [r for r, pool in pools.items() if r in mirrored or pool.aggregates & shared]
        queue = [*(mirrored - pools.keys()), *touched]
        for start in range(0, len(queue), BATCH):
            self._copy_batch(queue[start : start + BATCH])

    def _copy_batch(self, roots: Collection[str]) -> None:
        cache = self.cache
        state = self._client.get_mirror_state([cache.trees[root].name for root in roots])
        cache.changed.difference_update(roots)
        try:
            hosts = [
                host | {"known_claims": state["claims"].get(host["report"]["name"], [])}
                for host in cache.read(roots)
            ]
            stale = self._mirror_client.write_hosts(hosts, state["revision"])
        except BaseException:
            cache.changed.update(roots)
            raise
        cache.changed.update(map(cache.roots.__getitem__, stale))

    def _copy_aggregates(self) -> None:
        cache = self.cache
        aggregates = cache.directory.mirrored_aggregates(cache.trees)
        filters = list(map(cache.directory.with_node_names, cache.isolating_filters))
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
