"""This process's copy of the ledger. It changes only by applying the ledger's revisions."""

import contextlib
import gc
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from oslo_log import log

from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable
from scheduler._leases.alarms import ringing
from scheduler._leases.book import Book
from scheduler._ledger.databases.connection import Query
from scheduler._ledger.ledger import Ledger
from scheduler._ledger.session import Session, abandonment
from scheduler._ledger.tables.decisions import Decisions, numbering
from scheduler._ledger.tables.log import Bookmark, tail_after
from scheduler._model.claim import Claim
from scheduler._model.contact import Contact
from scheduler._model.context import Context
from scheduler._model.lease import Lease
from scheduler._model.policy import Policy
from scheduler._model.records import Changes, HostRecord
from scheduler._model.settings import Settings
from scheduler._model.workers import WorkerRecord
from scheduler._service.storage import Storage
from scheduler.errors import Unavailable

LOG = log.getLogger(__name__)

_OBJECTS_WORTH_A_COLLECTION = 200_000


@dataclass(slots=True)
class Transaction:
    session: Session
    #: The hosts and pools that other writers changed since the last catch-up.
    touched: set[str]
    #: To be written when the transaction ends.
    changes: Changes
    contacts: dict[str, Contact] = field(default_factory=dict)


def _touched_by(revisions: list[Changes], claims: list[Claim]) -> set[str]:
    touched = {place for claim in claims for place in claim.places}
    for changes in revisions:
        touched.update((record.name for record in changes.hosts), changes.removed)
    return touched


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """While a whole ledger is read, it would scan what has been read again and again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        if gc.get_count()[0] > _OBJECTS_WORTH_A_COLLECTION:
            gc.collect()  # once and now, or calls would wait for it in each generation
    finally:
        gc.enable()


class Replica:
    def __init__(self, ledger: Ledger, settings: Settings, clock: Callable[[], float]) -> None:
        self.ledger = ledger
        self.settings = settings
        self.clock = clock
        #: None while the copy is to be read afresh.
        self._seen: Bookmark | None = None
        #: How often it has been. From one time to the next, revisions cannot be compared.
        self.readings = 0
        #: How often revisions that it had applied were undone, as by a restore or a failover.
        self.gaps = 0
        #: The aggregates in which others had just claimed when this process last got the lock.
        self.contested: set[str] = set()
        self._forget()

    @property
    def policy(self) -> Policy:
        return self.table.policy

    @property
    def revision(self) -> int:
        return self._seen.revision if self._seen else 0

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        shaped_by = settings.countable_capabilities, tuple(settings.topology_levels)
        has_new_notice = settings.lease_notice != self.book.notice
        if has_new_notice or shaped_by != (self.table.countable, self.table.hierarchy):
            self._seen = None

    def host(self, name: str) -> Host:
        """A host that the ledger itself names, as a claim does."""
        host = self.table.get(name)
        assert host, name
        return host

    def record(self, name: str) -> HostRecord:
        """A host's record, which is blank until something describes the host."""
        host = self.table.get(name)
        is_held_back = not self.settings.enable_new_hosts
        return host.record if host else HostRecord(name, awaits_enabling=is_held_back)

    def claims_of(self, instance_uuid: str) -> list[Claim]:
        """An instance's claim, and then its destination if it is moving."""
        claims = map(self.claims.__getitem__, self._claim_ids.get(instance_uuid, ()))
        return sorted(claims, key=lambda claim: claim.move == "destination")

    def lease(self, lease_id: str) -> Lease | None:
        """Only live ones are in memory, so this is not for use inside a transaction."""
        if lease_id in self.book.leases:
            return self.book.leases[lease_id]
        with self.ledger.session() as session:
            return session.leases.get(lease_id)

    def next_expiry(self) -> float:
        return self._expiries[0][0] if self._expiries else math.inf

    def expired(self) -> list[Claim]:
        """The pending claims whose time is up."""
        now, expiries = self.clock(), self._expiries
        while expiries and not self._is_pending(expiries[0][1]):
            heapq.heappop(expiries)
        return [self.claims[key] for key in ringing(expiries, now) if self._is_pending(key)]

    def catch_up(self) -> None:
        if self._seen:
            self._follow()
        else:
            with _collector_paused():
                self._follow()

    def workers(self) -> list[WorkerRecord]:
        with self.ledger.session() as session:
            return session.workers.all(self.clock())

    def decisions(self, session: Session) -> Decisions:
        return session.decisions(self.settings, self.clock())

    @contextlib.contextmanager
    def transaction(self, caller: Context | None = None) -> Iterator[Transaction]:
        """Lock out other writers, catch up, and on leaving commit whatever was put in.

        Memory changes only after the commit. If the commit's outcome is lost, the next catch-up
        finds it in the log. It is refused if its `caller` has given up on the call and moved on,
        or if it takes a project past its storage limit.
        """
        expected = self._tail()
        if caller:
            expected += [*abandonment(caller.tries), numbering(caller.request_id)]
        with self.ledger.session(locked=True, expected=expected) as session:
            seen, missed = self._seen, self._missed(session)
            touched = _touched_by(missed, self._apply(missed, session.head)) if missed else set()
            self.contested = {claim.aggregate for changes in missed for claim in changes.claimed}
            if seen and missed and missed[0].is_snapshot:
                # What the caller has worked out may rest on hosts or claims that never were.
                raise Unavailable(
                    f"the ledger at {self.ledger.name} had to be read afresh during the call"
                )
            if caller and session.abandoned_among(caller.tries):
                raise Unavailable("the caller has abandoned this call")
            transaction = Transaction(session, touched, Changes(session.revision + 1))
            yield transaction
            changes = transaction.changes
            self._storage.admit(changes, session, self.settings)
            if changes.ended:
                self.decisions(session).note_ends(self._leaving(changes))
            heard, unused = transaction.contacts.values(), self._storage.unused_after(changes)
            session.commit(changes, heard, self.clock(), self.settings, unused)
        if changes:
            self._apply([changes], session.head)

    def _follow(self) -> None:
        with self.ledger.session(expected=self._tail()) as session:
            if session.head == self._seen:
                return
            missed = self._missed(session)
        self._apply(missed, session.head)

    def _tail(self) -> list[Query]:
        return [tail_after(self._seen)] if self._seen else []

    def _missed(self, session: Session) -> list[Changes]:
        missed = session.since(self._seen)
        if self._seen and missed and missed[0].is_snapshot:
            self.gaps += not session.has_left_behind(self._seen)
            LOG.warning(
                "Reading the ledger afresh: it was restored, or its log is far past revision %d",
                self.revision,
            )
        return missed

    def _leaving(self, changes: Changes) -> set[str]:
        """The instances that these changes leave with no claim."""
        staying = {claim.instance_uuid for claim in (*changes.claimed, *changes.amended)}
        return {self.claims[key].instance_uuid for key in changes.ended} - staying

    def _is_pending(self, claim_id: str) -> bool:
        return claim_id in self.claims and self.claims[claim_id].state == "pending"

    def _forget(self) -> None:
        self.table = HostTable(self.settings.countable_capabilities, self.settings.topology_levels)
        self.book = Book(self.table, self.settings.lease_notice)
        #: The last revision that may have brought events.
        self.leases_changed_at = 0
        #: Those of instances.
        self.claims: dict[str, Claim] = {}
        self._claim_ids: dict[str, tuple[str, ...]] = {}
        self._expiries: list[tuple[float, str]] = []
        self._storage = Storage(self.claims, self.book.leases)
        self.readings += 1

    def _apply(self, revisions: list[Changes], reached: Bookmark) -> list[Claim]:
        """Return the claims and the holds that came, changed or went."""
        affected: list[Claim] = []
        # Should this be interrupted, half a revision is worse than none: start afresh.
        self._seen = None
        for changes in revisions:
            if changes.is_snapshot:
                self._forget()
            if changes.policy:
                self.book.set_policy(changes.policy)
            for record in changes.hosts:
                self.book.describe(record)
            for lease in changes.leases:
                self._storage.put_lease(lease)
                affected += self.book.put(lease)
            if changes.ended:
                affected += self._end(changes.ended)
            if changes.claimed or changes.amended or changes.activated:
                affected += self._hold(changes)
            if changes.leases or changes.is_snapshot:
                self.leases_changed_at = changes.revision
            for name in changes.removed:
                self._remove(name)
        if revisions and revisions[0].is_snapshot:
            # A call under way must not believe these before the contacts have been reviewed.
            records = (host.record for host in self.table.hosts)
            self.table.unheard = {r.name for r in records if r.report and not (r.down or r.mirror)}
        self._seen = reached
        return affected

    def _hold(self, changes: Changes) -> list[Claim]:
        # While the log is replayed over a snapshot, a claim may name a host deleted since.
        new = [claim for claim in changes.claimed if self.table.get(claim.host)]
        amended = [claim for claim in changes.amended if claim.id in self.claims]
        active = [self.claims[key].activated() for key in changes.activated if key in self.claims]
        held = []
        for claim in map(self._storage.put_claim, (*new, *amended, *active)):
            held.append(claim)
            if claim.id not in self.claims:
                ids = self._claim_ids.get(claim.instance_uuid, ())
                self._claim_ids[claim.instance_uuid] = (*ids, claim.id)
            self.claims[claim.id] = claim
            if claim.expires_at is not None:
                heapq.heappush(self._expiries, (claim.expires_at, claim.id))
        self.book.change_claims(put=held)
        return held

    def _end(self, ids: Iterable[str]) -> list[Claim]:
        ended = [self.claims.pop(key) for key in ids if key in self.claims]
        for claim in ended:
            self._storage.drop_claim(claim)
            ids = self._claim_ids.pop(claim.instance_uuid)
            if others := tuple(key for key in ids if key != claim.id):
                self._claim_ids[claim.instance_uuid] = others
        self.book.change_claims(drop=ended)
        return ended

    def _remove(self, name: str) -> None:
        if host := self.table.get(name):
            self._end([claim.id for claim in host.claims.values() if claim.host == name])
            self.book.remove(name)
