"""The state that all calls share, behind one lock."""

import math
import threading
from collections.abc import Callable, Collection

from oslo_log import log

from scheduler._leases.draft import Draft
from scheduler._leases.planner import Planner
from scheduler._ledger.ledger import Ledger
from scheduler._model.meter import Meter
from scheduler._model.policy import Policy
from scheduler._model.settings import Settings
from scheduler._service.hosts.contacts import Contacts
from scheduler._service.hosts.intake import Intake
from scheduler._service.leases.leasing import Leasing
from scheduler._service.leases.outbox import Outbox
from scheduler._service.replica import Replica
from scheduler._service.stacks.building import Stacks
from scheduler.errors import Unavailable

LOG = log.getLogger(__name__)


class Core:
    def __init__(
        self,
        ledger: Ledger,
        settings: Settings,
        clock: Callable[[], float],
        aggregates: Collection[str],
        seed: str,
        is_worker: bool,
    ) -> None:
        #: Held for any use of the rest, and never while waiting for another worker's answer.
        self.lock = threading.Lock()
        self.meter = Meter()
        self.replica = Replica(ledger, settings, clock)
        self.contacts = Contacts(self.replica)
        self.intake = Intake(self.replica, self.contacts, self.meter)
        self.stacks = Stacks(settings.plugin_modules)
        self.leasing = Leasing(self.replica, self._planner, self.serves, is_worker)
        self.outbox = Outbox(self.replica)
        #: Those that this process serves. Empty means all.
        self.aggregates = frozenset(aggregates)
        self._seed = seed
        #: A policy, and what was amiss with it. After a restore, its version may be another's.
        self._reviewed: tuple[Policy, dict[str, str]] | None = None

    @property
    def draw(self) -> str:
        """Settles ties: differently on each worker, and anew after each change to the ledger."""
        return f"{self._seed} {self.replica.revision}"

    def serves(self, aggregate: str) -> bool:
        if not self.aggregates or aggregate in self.aggregates:
            return True
        private = self.replica.policy.private.get(aggregate)
        return bool(private and private.source in self.aggregates)

    def reconfigure(self, settings: Settings) -> None:
        self.replica.reconfigure(settings)
        self.stacks = Stacks(settings.plugin_modules)
        self._reviewed = None
        self.contacts.check_again()

    def review(self) -> dict[str, str]:
        """Load the stacks of the aggregates served, and say why for each that will not load."""
        policy = self.replica.policy
        # Looking for a missing plugin scans every installed package, while calls wait.
        if not self._reviewed or self._reviewed[0] is not policy:
            problems = {}
            for name in filter(self.serves, policy.governing):
                try:
                    self.stacks.serving(policy, name)
                except Unavailable as problem:
                    problems[name] = str(problem)
            self._reviewed = policy, problems
        return self._reviewed[1]

    def catch_up(self) -> None:
        self.replica.catch_up()
        self.contacts.follow_the_ledger()

    def refresh(self) -> None:
        """Catch up with the ledger and the clock. Every call starts here."""
        self.catch_up()
        self._expire_claims()
        self.contacts.keep_watch()
        self.leasing.keep_time()

    def next_due(self) -> float:
        """When `refresh` may next have something to do for a lease."""
        replica = self.replica
        if not replica.book.leases:
            return math.inf
        due = replica.book.next_due(replica.clock())
        return min(due, replica.next_expiry(), self.contacts.next_silence())

    def abandon(self, tries: Collection[str]) -> None:
        """From now on, no worker commits anything for these sends."""
        if tries:
            with self.replica.transaction() as transaction:
                transaction.session.abandon(tries, self.replica.clock())

    def _planner(self, draft: Draft) -> Planner:
        return Planner(draft, self.stacks.serving, self.draw)

    def _expire_claims(self) -> None:
        if not self.replica.expired():
            return
        with self.replica.transaction() as transaction:
            expired = self.replica.expired()
            transaction.changes.ended = [claim.id for claim in expired]
        for claim in expired:
            self.meter.count("expired_claims")
            LOG.warning(
                "Claim %s of instance %s on %s expired unconfirmed",
                claim.id,
                claim.instance_uuid,
                claim.host,
            )
