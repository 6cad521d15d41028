"""When each host was last heard, and which have been silent too long."""

import itertools
import math
from collections.abc import Collection
from dataclasses import replace

from oslo_log import log

from scheduler.engine.host import Host
from scheduler.ledger.session import Session
from scheduler.model.contact import Contact
from scheduler.service.replica import Replica

LOG = log.getLogger(__name__)

_SAVES_IN_A_TIMEOUT = 6
_SAVED_AT_ONCE = 1000
_RECHECK_S = 0.25


class Contacts:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.known: dict[str, Contact] = {}
        #: For each contact that the ledger lacks, since when; the oldest comes first.
        self._unsaved: dict[str, float] = {}
        #: The span in which this process missed no broadcast.
        self._listened: tuple[float, float] | None = None
        self._next_check = -math.inf

    def listened(self, until: float | None) -> None:
        """Every broadcast before `until` has been read. None says that some may have been lost."""
        if until is None:
            self._listened = None
            return
        since, last = self._listened or (until, until)
        # After a freeze, of the broker or of this process, reports are still on their way.
        froze = until - last > max(1, self._replica.settings.host_timeout / 3)
        self._listened = (until if froze else since), until

    def note(self, contact: Contact) -> None:
        """Remember a routine contact. It reaches the ledger later, with others."""
        self.known[contact.host] = contact
        self._unsaved.setdefault(contact.host, contact.heard_at)

    def load(self, session: Session, hosts: Collection[str]) -> None:
        """Take in what other processes have heard of these hosts."""
        for stored in session.contacts(hosts):
            self.known[stored.host] = self.known.get(stored.host, stored).merged(stored)

    def ages(self, hosts: Collection[Host]) -> dict[str, float]:
        """The seconds since each of these hosts was heard, for those that ever were."""
        names = [host.name for host in hosts if host.record.report]
        with self._replica.ledger.session() as session:
            self.load(session, names)
        now = self._replica.clock()
        return {n: max(0, now - self.known[n].heard_at) for n in names if n in self.known}

    def save(self, everything: bool = False) -> None:
        wait = self._replica.settings.host_timeout / _SAVES_IN_A_TIMEOUT
        oldest = next(iter(self._unsaved.values()), None)
        if oldest is None or not (everything or self._replica.clock() - oldest >= wait):
            return
        hosts = list(itertools.islice(self._unsaved, None if everything else _SAVED_AT_ONCE))
        with self._replica.transaction() as transaction:
            self.load(transaction.session, hosts)
            transaction.contacts = {host: self.known[host] for host in hosts}
        for host in hosts:
            del self._unsaved[host]

    def next_silence(self) -> float:
        """No host can go down before this time."""
        return self._next_check if self._watched() else math.inf

    def check_again(self) -> None:
        self._next_check = -math.inf

    def mark_silent_hosts_down(self) -> None:
        replica, now = self._replica, self._replica.clock()
        if now < self._next_check:
            return
        if suspects := self._silent(now):
            with replica.ledger.session() as session:
                self.load(session, suspects)
        if suspects and (suspects := self._silent(now)):
            with replica.transaction() as transaction:
                self.load(transaction.session, suspects)
                silent = [name for name in self._silent(now) if name in suspects]
                transaction.changes.hosts = [
                    replace(replica.host(name).record, down=True) for name in silent
                ]
            for name in silent:
                LOG.warning("Host %s is down: silent for %g s", name, replica.settings.host_timeout)

        # A host that is first heard from now on cannot fall silent within a timeout.
        timeout = replica.settings.host_timeout
        wait = timeout - max((self._silence(host, now) for host in self._watched()), default=0)
        self._next_check = now + (max(wait, _RECHECK_S) if self._listened else wait)

    def _watched(self) -> list[Host]:
        return [h for h in self._replica.table.hosts if h.record.report and not h.record.down]

    def _silent(self, now: float) -> set[str]:
        timeout = self._replica.settings.host_timeout
        return {host.name for host in self._watched() if self._silence(host, now) >= timeout}

    def _silence(self, host: Host, now: float) -> float:
        """How long a host has been silent while somebody could have heard it."""
        contact = self.known.get(host.name)
        if contact is None:
            return math.inf  # until the ledger has been asked
        if contact.direct:
            return now - contact.heard_at
        if self._listened is None:
            return 0
        since, until = self._listened
        return max(0, until - max(since, contact.heard_at))
