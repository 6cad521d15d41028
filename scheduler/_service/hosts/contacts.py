"""When each host was last heard, and which have been silent too long."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from oslo_log import log

from scheduler._engine.fleet.host import Host
from scheduler._ledger.session import Session
from scheduler._model.contact import Contact
from scheduler._service.replica import Replica

LOG = log.getLogger(__name__)

_SAVES_IN_A_TIMEOUT = 6
# Calls wait while a batch is saved, so it is small; but a larger fleet's must keep up with it.
_BATCHES, _SMALLEST_BATCH = 150, 30
# Workers hear the same report at most this part of a timeout apart, or each saves its own time.
_SLACK = 0.01
_RECHECK_S = 0.25


class Contacts:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.known: dict[str, Contact] = {}
        #: For each contact that the ledger lacks, since when; the oldest comes first.
        self._unsaved: OrderedDict[str, float] = OrderedDict()
        #: The span in which this process missed no broadcast.
        self._listened: tuple[float, float] | None = None
        #: A heap of the hosts that are up, each with the first time at which it could go down.
        self._agenda: list[tuple[float, str]] = []
        self._on_agenda: set[str] = set()
        #: When to look for hosts that the agenda lacks.
        self._next_survey = -math.inf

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

    def note_saved(self, contacts: Mapping[str, Contact]) -> None:
        self.known.update(contacts)
        for host in contacts:
            self._unsaved.pop(host, None)

    def load(self, session: Session, hosts: Collection[str]) -> None:
        """Take in what other processes have heard of these hosts."""
        for stored in session.contacts(hosts):
            self._merge(stored)

    def ages(self, hosts: Collection[Host]) -> dict[str, float]:
        """The seconds since each of these hosts was heard, for those that ever were."""
        names = [host.name for host in hosts if host.record.report]
        with self._replica.ledger.session() as session:
            self.load(session, names)
        now = self._replica.clock()
        return {n: max(0, now - self.known[n].heard_at) for n in names if n in self.known}

    def save_some(self) -> bool:
        """Save a few contacts, if the oldest has waited long enough. Say whether it had."""
        wait = self._replica.settings.host_timeout / _SAVES_IN_A_TIMEOUT
        oldest = next(iter(self._unsaved.values()), None)
        if oldest is None or self._replica.clock() - oldest < wait:
            return False
        size = max(_SMALLEST_BATCH, len(self._unsaved) // _BATCHES)
        self._save(list(itertools.islice(self._unsaved, size)))
        return True

    def save_all(self) -> None:
        if self._unsaved:
            self._save(list(self._unsaved))

    def next_silence(self) -> float:
        """No host can go down before this time."""
        if self._agenda:
            return min(self._agenda[0][0], self._next_survey)
        return self._next_survey if any(self._watched()) else math.inf

    def check_again(self) -> None:
        self._agenda, self._on_agenda, self._next_survey = [], set(), -math.inf

    def mark_silent_hosts_down(self) -> None:
        now, due = self._replica.clock(), []
        if now >= self._next_survey:
            # A host that is first heard from now on cannot fall silent within a timeout.
            self._next_survey = now + self._replica.settings.host_timeout
            due = [name for name in self._watched() if name not in self._on_agenda]
        while self._agenda and self._agenda[0][0] <= now:
            due.append(heapq.heappop(self._agenda)[1])
        if due:
            try:
                self._mark_down(due, now)
            finally:
                self._put_on_agenda(due, now)

    def _save(self, hosts: list[str]) -> None:
        # Every worker hears every report, and only the first need take the ledger's lock for it.
        slack, news = self._replica.settings.host_timeout * _SLACK, dict.fromkeys(hosts)
        with self._replica.ledger.session() as session:
            for stored in session.contacts(hosts):
                if not self._merge(stored).adds_to(stored, slack):
                    del news[stored.host]
        if news:
            with self._replica.transaction() as transaction:
                self.load(transaction.session, news)
                transaction.contacts = {host: self.known[host] for host in news}
        for host in hosts:
            del self._unsaved[host]

    def _merge(self, stored: Contact) -> Contact:
        own = self.known.get(stored.host)
        merged = self.known[stored.host] = own.merged(stored) if own else stored
        return merged

    def _mark_down(self, names: list[str], now: float) -> None:
        replica = self._replica
        if suspects := self._silent(names, now):
            with replica.ledger.session() as session:
                self.load(session, suspects)
        if suspects := self._silent(suspects, now):
            with replica.transaction() as transaction:
                self.load(transaction.session, suspects)
                silent = self._silent(suspects, now)
                transaction.changes.hosts = [
                    replace(replica.host(name).record, down=True) for name in silent
                ]
            for name in silent:
                LOG.warning("Host %s is down: silent for %g s", name, replica.settings.host_timeout)

    def _put_on_agenda(self, names: list[str], now: float) -> None:
        timeout = self._replica.settings.host_timeout
        self._on_agenda.difference_update(names)
        for name in filter(self._is_watched, names):
            wait = max(0, timeout - self._silence(name, now))
            if wait and self._listened:
                wait = max(wait, _RECHECK_S)
            heapq.heappush(self._agenda, (now + wait, name))
            self._on_agenda.add(name)

    def _watched(self) -> Iterator[str]:
        records = (host.record for host in self._replica.table.hosts)
        return (record.name for record in records if record.report and not record.down)

    def _is_watched(self, name: str) -> bool:
        host = self._replica.table.get(name)
        return bool(host and host.record.report and not host.record.down)

    def _silent(self, names: list[str], now: float) -> list[str]:
        timeout = self._replica.settings.host_timeout
        return [n for n in names if self._silence(n, now) >= timeout and self._is_watched(n)]

    def _silence(self, name: str, now: float) -> float:
        """How long a host has been silent while somebody could have heard it."""
        contact = self.known.get(name)
        if contact is None:
            return math.inf  # until the ledger has been asked
        if contact.direct:
            return now - contact.heard_at
        if self._listened is None:
            return 0
        since, until = self._listened
        return max(0, until - max(since, contact.heard_at))
