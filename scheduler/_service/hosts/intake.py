"""Takes in hosts' reports. One that is next in sequence and changes nothing costs no write."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from oslo_log import log

from scheduler._engine.fleet.accounting import with_absences, with_broadcast, with_new_claims
from scheduler._engine.fleet.host import Host
from scheduler._model.claim import Claim
from scheduler._model.contact import Contact
from scheduler._model.meter import Meter
from scheduler._model.records import HostRecord
from scheduler._model.report import Report
from scheduler._model.settings import Settings
from scheduler._service.hosts.arrivals import Arrival, Reader
from scheduler._service.hosts.contacts import Contacts
from scheduler._service.replica import Replica
from scheduler.errors import Unavailable

LOG = log.getLogger(__name__)


@dataclass(slots=True)
class _Settled:
    """A host's last broadcast, the record that came of it, and all else that went into that."""

    arrival: Arrival
    record: HostRecord
    settings: Settings
    #: None if the same report could give another record even with the same claims.
    claims: tuple[Claim, ...] | None

    def stands(self, arrival: Arrival, host: Host, settings: Settings) -> bool:
        return (
            arrival.report is self.arrival.report
            and host.record is self.record
            and settings is self.settings
            and tuple(host.claims.values()) == self.claims
        )


class Intake:
    def __init__(self, replica: Replica, contacts: Contacts, meter: Meter) -> None:
        self._replica = replica
        self._contacts = contacts
        self._meter = meter
        self._reader = Reader()
        self._settled: dict[str, _Settled] = {}

    def parse(self, raw: object) -> Arrival:
        """Needs no lock."""
        return self._reader.read(raw, self._replica.settings.countable_capabilities)

    def parse_broadcast(self, raw: object) -> Arrival:
        """As `parse`, for what was decoded from JSON."""
        settings, name = self._replica.settings, raw.get("name") if isinstance(raw, dict) else None
        settled = self._settled.get(name) if isinstance(name, str) else None
        last = settled.arrival if settled and settled.settings is settings else None
        return self._reader.read_json(raw, settings.countable_capabilities, last)

    def receive(self, arrivals: Iterable[Arrival], direct: bool) -> None:
        """Take reports in order of arrival. `direct` ones did not come over the bus."""
        now, table = self._replica.clock(), self._replica.table
        if len(self._settled) > 2 * len(table.hosts):
            self._settled = {name: one for name, one in self._settled.items() if table.get(name)}
        news: dict[str, list[Arrival]] = {}
        for arrival in arrivals:
            name = arrival.report.name
            if direct or name in news or not self._pass_as_routine(name, arrival, now):
                news.setdefault(name, []).append(arrival)
        if news:
            self._write(news, now, direct)

    def receive_each(self, broadcasts: Sequence[Arrival]) -> None:
        """As `receive`, but one that trips over a defect here takes no other down with it."""
        try:
            self.receive(broadcasts, direct=False)
        except Unavailable:
            raise
        except Exception:
            if len(broadcasts) == 1:
                LOG.exception("Dropping a report of %s", broadcasts[0].report.name)
                self._meter.count("dropped_broadcasts", "invalid")
            else:
                for arrival in broadcasts:
                    self.receive_each([arrival])

    def _pass_as_routine(self, name: str, arrival: Arrival, now: float) -> bool:
        """Note a report that only shows its host to be alive, and say whether it was one."""
        host, contact = self._replica.table.get(name), self._contacts.known.get(name)
        if not host or not contact or contact.direct:
            return False
        # After a gap the ledger must learn the new seq, or another worker would take a late report.
        if not contact.is_followed_by(arrival.stamp):
            return False
        settled = self._settled.get(name)
        if not (settled and settled.stands(arrival, host, self._replica.settings)):
            if arrival.report != host.record.report or self._listed_pending(arrival.report):
                return False
            if self._fold(host.record, contact, arrival, now) is not host.record:
                return False
        self._contacts.note(contact.after(arrival.stamp, now, direct=False))
        return True

    def _write(self, news: dict[str, list[Arrival]], now: float, direct: bool) -> None:
        replica = self._replica
        returned, changed = [], []
        with replica.transaction() as transaction:
            self._contacts.load(transaction.session, news)
            for name, arrivals in news.items():
                held = record = replica.record(name)
                contact = self._contacts.known.get(name) or Contact(name)
                confirmed: set[str] = set()
                for arrival in arrivals:
                    if contact.outdates(arrival.stamp, now, replica.settings.host_timeout):
                        LOG.debug("Dropping an outdated report of %s", name)
                        self._meter.count("dropped_broadcasts", "outdated")
                        continue
                    if contact.is_skipped_past_by(arrival.stamp):
                        self._meter.count("dropped_broadcasts", "missing")
                    record = self._fold(record, contact, arrival, now)
                    contact = transaction.contacts[name] = contact.after(arrival.stamp, now, direct)
                    confirmed.update(self._listed_pending(arrival.report))
                transaction.changes.activated += confirmed
                if record is not held:
                    transaction.changes.hosts.append(record)
                    changed.append((held.report, record.report))
                    if held.down or not held.report:
                        returned.append(name)
        self._contacts.note_saved(transaction.contacts)
        replica.table.refresh()
        for name in returned:
            LOG.info("Host %s is reporting", name)
        for before, after in changed:
            _log_faults(before, after)

    def _fold(self, held: HostRecord, contact: Contact, arrival: Arrival, now: float) -> HostRecord:
        """The record after a report. If that changes nothing, it is `held` itself."""
        replica, (report, stamp, digest) = self._replica, arrival
        host = replica.table.get(report.name)
        claims, grace = host.portions() if host else (), replica.settings.claim_timeout
        # Another worker got there first, and settled it against the claims of that moment.
        is_repeat = contact.repeats(stamp) and report == held.report
        if is_repeat:
            record = replace(held, down=False) if held.down else held
        else:
            countable = replica.table.countable
            record = with_broadcast(held, report, claims, countable, replica.revision + 1)
            record = with_new_claims(held, record, claims, countable, now, grace)
        record = with_absences(record, claims, now, grace)
        record = held if record == held else record

        if digest:
            assert record.report
            # Time alone ages new and unlisted claims, and a confirmation may not commit.
            is_ageing = record.new_claims or record.unlisted.keys() != record.orphans
            is_open = is_ageing or self._listed_pending(report)
            seen = None if is_repeat or is_open else tuple(host.claims.values() if host else ())
            last = Arrival(record.report, stamp, digest)
            self._settled[report.name] = _Settled(last, record, replica.settings, seen)
        return record

    def _listed_pending(self, report: Report) -> list[str]:
        """The pending claims that a report confirms by listing their instances."""
        host = self._replica.table.get(report.name)
        claims = (
            host.claims.values() if host and report.instances and not host.record.mirror else ()
        )
        pending = {claim.instance_uuid for claim in claims if claim.state == "pending"}
        confirmed = []
        for uuid in pending.intersection(report.instances or ()) if pending else ():
            here = [claim for claim in self._replica.claims_of(uuid) if claim.host == report.name]
            # An instance that is resized in place is listed in its old size too.
            confirmed += [claim.id for claim in here[:1] if claim.state == "pending"]
        return confirmed


def _log_faults(before: Report | None, after: Report | None) -> None:
    if not after or (before and before.is_built_like(after)):
        return
    old, new = (
        {path: one.fault for path, one, _ in (report.walk() if report else ()) if one.fault}
        for report in (before, after)
    )
    for path, fault in sorted(new.items() - old.items()):
        LOG.warning("%s has failed: %s", path, fault)
    for path in sorted(old.keys() - new.keys()):
        LOG.info("%s is no longer faulty", path)
