"""Copies what a survey finds into the ledger."""

import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from scheduler._client import Client
from scheduler._integrations.mirroring import BATCH, Scribe
from scheduler._integrations.nova.api import Json
from scheduler._integrations.nova.survey import Lists, Survey
from scheduler.errors import SchedulerError, Unavailable

# So that a request which waits for a round does not wait for a backlog.
MOST_IN_A_ROUND = 16


class Poll(NamedTuple):
    lists: Lists
    #: For a sweep: the ids of the active claims on each mirrored host.
    claims: dict[str, list[str]] | None


class Done(NamedTuple):
    #: After a sweep: the trees that may change without a sign.
    doubtful: set[str]
    has_backlog: bool


class Copier:
    """For one thread. What an outage interrupts is still in `survey.changed`."""

    def __init__(self, survey: Survey, client: Client) -> None:
        self.survey, self._client = survey, client
        #: How long the last poll took.
        self.poll_seconds = 0.0
        self._names: set[str] = set()
        #: The aggregates and the filters that were last written.
        self._policy: tuple[Json, list[Json]] | None = None
        self._scribe = Scribe(client, "Placement")

    def load(self) -> None:
        self._take_in(self.poll(is_sweep=True))
        self._copy(self.survey.changed)

    def poll(self, is_sweep: bool) -> Poll:
        """It changes nothing in the survey or the ledger, so another thread may call it."""
        # First, or a host that another gateway adds meanwhile would seem to have gone.
        claims = self._client.get_mirror_state()["claims"] if is_sweep else None
        began = time.monotonic()
        lists = self.survey.fetch_lists()
        self.poll_seconds = time.monotonic() - began
        return Poll(lists, claims)

    def make_a_round(
        self, awaited: set[str], due: Iterable[str], poll: Poll | None, wants_aggregates: bool
    ) -> Done:
        """Copy the trees that are `awaited`, and a few of the others that have changed."""
        changed, doubtful = self.survey.changed, set[str]()
        changed.update(awaited, due)
        before = set(changed)
        if poll:
            doubtful = self._take_in(poll)
        elif wants_aggregates:
            self.survey.read_aggregates()
            self._copy_aggregates()
        # A change of zone must not wait behind the backlog, and what a poll found comes next.
        urgent = awaited | (changed - before if wants_aggregates else set())
        backlog = [*(changed - before - urgent), *(before - urgent)]
        if roots := urgent.union(backlog[:MOST_IN_A_ROUND]):
            self._copy(roots)
        # Another gateway got in between, and what it wrote may be older than what was asked for.
        if again := urgent & changed:
            self._copy(again)
        return Done(doubtful, has_backlog=len(backlog) > MOST_IN_A_ROUND)

    def _take_in(self, poll: Poll) -> set[str]:
        """A sweep doubts the ledger too, and returns the trees that may change without a sign."""
        survey, (lists, claims) = self.survey, poll
        if claims is not None:
            self._names.update(claims)
            self._policy = None
        survey.take_in(lists)
        listed = {one.name for one in lists.providers} | {t.name for t in survey.trees.values()}
        self._scribe.delete_hosts(self._names - listed)
        self._names = self._names & listed | survey.roots.keys()
        survey.unconfirmed = frozenset(self._names - survey.roots.keys())
        self._copy_aggregates()
        if claims is None:
            return set()
        survey.changed.update(root for name, root in survey.roots.items() if name not in claims)
        return {
            root
            for name, root in survey.roots.items()
            if claims.get(name) or survey.consumers_on(root) or survey.trees[root].is_pool
        }

    def _copy(self, roots: Iterable[str]) -> None:
        survey, wanted = self.survey, set(roots)
        if self._policy is None:
            self._copy_aggregates()  # or a new host could be outside its policy
        mirrored = wanted.intersection(survey.roots.values())
        survey.changed -= wanted - mirrored
        survey.changed |= mirrored
        # What a pool has in use is told from the claims of its hosts, so it comes after them.
        pools = {root: tree for root, tree in survey.trees.items() if tree.is_pool}
        shared = frozenset[str]().union(*(survey.trees[root].aggregates for root in mirrored))
        touched = [r for r, pool in pools.items() if r in mirrored or pool.aggregates & shared]
        queue = [*(mirrored - pools.keys()), *touched]
        for start in range(0, len(queue), BATCH):
            self._copy_batch(queue[start : start + BATCH])

    def _copy_batch(self, roots: Collection[str]) -> None:
        survey = self.survey
        state = self._client.get_mirror_state([survey.trees[root].name for root in roots])
        survey.changed.difference_update(roots)
        try:
            hosts = [
                host | {"known_claims": state["claims"].get(host["report"]["name"], [])}
                for host in survey.read(roots)
            ]
            stale = self._scribe.write_hosts(hosts, state["revision"])
        except BaseException:
            survey.changed.update(roots)
            raise
        survey.changed.update(map(survey.roots.__getitem__, stale))

    def _copy_aggregates(self) -> None:
        survey = self.survey
        aggregates = survey.directory.mirrored_aggregates(survey.trees)
        filters = list(map(survey.directory.naming_nodes, survey.isolating_filters))
        if (aggregates, filters) == self._policy:
            return
        self._policy = None
        try:
            self._scribe.write_aggregates(aggregates, filters)
        except Unavailable:
            raise
        except SchedulerError as problem:
            # To go on would be to place by a policy that the cloud no longer has.
            raise Unavailable(f"Nova's aggregates cannot be mirrored: {problem}") from None
        self._policy = aggregates, filters
