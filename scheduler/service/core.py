"""The state that all calls share, behind one lock."""

import threading
from collections.abc import Callable, Collection

from oslo_log import log

from scheduler.ledger.ledger import Ledger
from scheduler.model.settings import Settings
from scheduler.service.contacts import Contacts
from scheduler.service.replica import Replica
from scheduler.service.reports import Intake
from scheduler.service.stacks import Stacks

LOG = log.getLogger(__name__)


class Core:
    def __init__(
        self,
        ledger: Ledger,
        settings: Settings,
        clock: Callable[[], float],
        aggregates: Collection[str],
    ) -> None:
        #: Held for any use of the rest, and never while waiting for another worker's answer.
        self.lock = threading.Lock()
        self.replica = Replica(ledger, settings, clock)
        self.contacts = Contacts(self.replica)
        self.intake = Intake(self.replica, self.contacts)
        self.stacks = Stacks(settings.plugin_modules)
        #: Those that this process serves. Empty means all.
        self.aggregates = frozenset(aggregates)

    def serves(self, aggregate: str) -> bool:
        return not self.aggregates or aggregate in self.aggregates

    def refresh(self) -> None:
        """Catch up with the ledger and the clock. Every call starts here."""
        self.replica.catch_up()
        self._expire_claims()
        self.contacts.mark_silent_hosts_down()

    def abandon(self, tries: Collection[str]) -> None:
        """From now on, no worker commits anything for these sends."""
        if tries:
            with self.replica.transaction() as transaction:
                transaction.session.abandon(tries, self.replica.clock())

    def _expire_claims(self) -> None:
        if not self.replica.expired():
            return
        with self.replica.transaction() as transaction:
            expired = self.replica.expired()
            transaction.changes.ended = [claim.id for claim in expired]
        for claim in expired:
            LOG.warning(
                "Claim %s of instance %s on %s expired unconfirmed",
                claim.id,
                claim.instance_uuid,
                claim.host,
            )
