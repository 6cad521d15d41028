"""The one way in which leases change: drafted from memory, then committed as one revision."""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import TypeVar

from oslo_log import log

from scheduler._leases.draft import Draft
from scheduler._leases.planner import Planner
from scheduler._leases.tending import tend
from scheduler._leases.whole_hosts import with_private_aggregates
from scheduler._model.history import Authorship
from scheduler._model.lease import Event
from scheduler._model.request import new_id
from scheduler._service.leases.views import lease_view
from scheduler._service.replica import Replica, Transaction
from scheduler.errors import Conflict, Unavailable

LOG = log.getLogger(__name__)

T = TypeVar("T")
Transactions = Callable[[], contextlib.AbstractContextManager[Transaction]]

_PRUNE_EVERY_S = 3600
# After a look at the queues that was this slow, a worker rests from it this many times as long.
_SLOW_S, _REST = 0.02, 4
_RETRY_S = 1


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
        self._rests_until = self._broken_until = 0.0

    def keep_time(self) -> None:
        """Start, end and serve whatever is due."""
        book, now, began = self._replica.book, int(self._replica.clock()), time.monotonic()
        if book.next_due(now) > now or began < self._broken_until:
            return
        # Every report and release stirs the queues, and a long one must not crowd out the calls.
        rests = began < self._rests_until and not (book.due(now) or book.troubled)
        if rests and not (book.is_stirred and book.at_risk):
            return
        try:
            self.change(lambda _: None, self._replica.transaction, None, with_queues=not rests)
        except Unavailable:
            raise
        except Exception:
            # Every call begins here. Holds go on holding, so the other calls are safe without it.
            LOG.exception("Leases cannot be started or ended")
            self._broken_until = time.monotonic() + _RETRY_S
        if self._is_worker and not rests and (took := time.monotonic() - began) > _SLOW_S:
            self._rests_until = time.monotonic() + _REST * took

    def change(
        self,
        work: Callable[[Planner], T],
        transactions: Transactions,
        author: str | None,
        with_queues: bool = True,
    ) -> T:
        """`work` changes the planner's draft, or refuses by raising. It may run twice."""
        replica = self._replica
        draft, result = self._draft(work, with_queues)
        has_seen_all, version = True, replica.policy.version
        if draft.leases:
            with transactions() as transaction:
                if replica.policy.version != version or self._is_stale(draft, transaction.touched):
                    draft, result = self._draft(work, with_queues)
                has_seen_all = draft.revision == replica.revision
                self._write(draft, transaction, author)
        if has_seen_all:
            replica.book.settle(draft.now, with_queues)
        for kind, lease, reason in draft.happenings:
            level = log.WARNING if kind == "at_risk" else log.INFO
            LOG.log(level, "Lease %s: %s%s", lease.id, kind, f" ({reason})" if reason else "")
        return result

    def follow_up(self, planner: Planner) -> None:
        """Do what the changes in the draft have made due."""
        if not planner.draft.is_tended:
            tend(planner, self._serves, due=set(), troubled=set())

    def _draft(self, work: Callable[[Planner], T], with_queues: bool) -> tuple[Draft, T]:
        replica, book = self._replica, self._replica.book
        with Draft(book, int(replica.clock()), replica.revision) as draft:
            planner = self._planner_of(draft)
            tend(planner, self._serves, book.due(draft.now), book.troubled, with_queues)
            result = work(planner)
            self.follow_up(planner)
        return draft, result

    def _is_stale(self, draft: Draft, touched: set[str]) -> bool:
        """Whether others have changed any lease, or a host or a group that these leases are in."""
        if self._replica.leases_changed_at > draft.revision:
            return True
        before = filter(None, map(draft.book.leases.get, draft.leases))
        holds = (hold for lease in (*before, *draft.leases.values()) for hold in lease.claims())
        instances = (claim for key in draft.leases for claim in draft.instances(key))
        return bool(touched) and any(
            claim.group_name or not touched.isdisjoint(claim.places)
            for claim in itertools.chain(holds, instances)
        )

    def _write(self, draft: Draft, transaction: Transaction, author: str | None) -> None:
        for key in draft.leases.keys() - self._replica.book.leases.keys():
            if transaction.session.leases.get(key):
                raise Conflict(f"lease {key!r} has been made and finished meanwhile")
        changes, before = transaction.changes, self._replica.policy
        changes.leases = list(draft.leases.values())
        changes.amended = list(draft.amended.values())
        changes.events = [
            Event(new_id(), kind, draft.now, why, lease_view(lease, draft.instances(lease.id)))
            for kind, lease, why in draft.happenings
        ]
        if (policy := with_private_aggregates(before, changes.leases)).private != before.private:
            changes.policy = policy.model_copy(update={"version": before.version + 1})
            names = before.private | policy.private
            changed = [n for n in names if before.private.get(n) != policy.private.get(n)]
            changes.authorship = Authorship(author, ", ".join(f"private.{n}" for n in changed))
        if draft.now - self._pruned_at >= _PRUNE_EVERY_S:
            self._pruned_at, session = draft.now, transaction.session
            for kept in (session.leases, session.events):
                kept.prune(before=draft.now - self._replica.settings.lease_retention)
