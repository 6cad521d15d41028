"""The one way in which leases change: drafted from memory, then committed as one revision."""

import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from oslo_log import log

from scheduler.leases.draft import Draft
from scheduler.leases.planner import Planner
from scheduler.leases.tending import tend
from scheduler.leases.whole_hosts import following
from scheduler.model.history import Authorship
from scheduler.model.lease import Event
from scheduler.model.request import new_id
from scheduler.service.lease_views import lease_view
from scheduler.service.replica import Replica, Transaction

LOG = log.getLogger(__name__)

T = TypeVar("T")
Transactions = Callable[[], contextlib.AbstractContextManager[Transaction]]

_PRUNE_EVERY_S = 3600
# After a look at the queues that was this slow, a worker rests from it this many times as long.
_SLOW_S, _REST = 0.02, 4


class Leasing:
    def __init__(
        self,
        replica: Replica,
        planner_of: Callable[[Draft], Planner],
        serves: Callable[[str], bool],
        is_worker: bool,
    ) -> None:
        self._replica, self._planner_of, self._serves = replica, planner_of, serves
        self._is_worker = is_worker
        self._pruned_at = 0
        self._rests_until = 0.0

    def keep_time(self) -> None:
        """Start, end and serve whatever is due."""
        book, now = self._replica.book, int(self._replica.clock())
        if book.next_due(now) > now:
            return
        # Every report and release stirs the queues, and a long one must not crowd out the calls.
        if (began := time.monotonic()) < self._rests_until and not (book.due(now) or book.troubled):
            return
        self.change(lambda _: None, self._replica.transaction, author=None)
        if self._is_worker and (took := time.monotonic() - began) > _SLOW_S:
            self._rests_until = time.monotonic() + _REST * took

    def change(
        self, work: Callable[[Planner], T], transactions: Transactions, author: str | None
    ) -> T:
        """`work` changes the planner's draft, or refuses by raising. It may run twice."""
        replica = self._replica
        draft, result = self._draft(work)
        if draft.leases:
            with transactions() as transaction:
                # Any change at all can bear on a window, so it is not worth asking which.
                if draft.revision != replica.revision:
                    draft, result = self._draft(work)
                self._write(draft, transaction, author)
        replica.book.settle(draft.now)
        for kind, lease, reason in draft.happenings:
            level = log.WARNING if kind == "at_risk" else log.INFO
            LOG.log(level, "Lease %s: %s%s", lease.id, kind, f", as {reason}" if reason else "")
        return result

    def follow_up(self, planner: Planner) -> None:
        """Do what the changes in the draft have made due."""
        if not planner.draft.is_tended:
            tend(planner, self._serves, due=set(), troubled=set())

    def _draft(self, work: Callable[[Planner], T]) -> tuple[Draft, T]:
        replica, book = self._replica, self._replica.book
        with Draft(book, int(replica.clock()), replica.revision) as draft:
            planner = self._planner_of(draft)
            tend(planner, self._serves, book.due(draft.now), book.troubled)
            result = work(planner)
            self.follow_up(planner)
        return draft, result

    def _write(self, draft: Draft, transaction: Transaction, author: str | None) -> None:
        changes, before = transaction.changes, self._replica.policy
        changes.leases = list(draft.leases.values())
        changes.amended = list(draft.amended.values())
        changes.events = [
            Event(new_id(), kind, draft.now, why, lease_view(lease, draft.instances(lease.id)))
            for kind, lease, why in draft.happenings
        ]
        if (policy := following(before, changes.leases)).private != before.private:
            changes.policy = policy.model_copy(update={"version": before.version + 1})
            names = before.private | policy.private
            changed = [n for n in names if before.private.get(n) != policy.private.get(n)]
            changes.authorship = Authorship(author, ", ".join(f"private.{n}" for n in changed))
        if draft.now - self._pruned_at >= _PRUNE_EVERY_S:
            self._pruned_at, session = draft.now, transaction.session
            for kept in (session.leases, session.events):
                kept.prune(before=draft.now - self._replica.settings.lease_retention)
