"""Takes in hosts' reports. One that is next in sequence and changes nothing costs no write."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from oslo_log import log

from scheduler.engine.accounting import with_absences, with_broadcast
from scheduler.errors import Unavailable
from scheduler.model.contact import Contact
from scheduler.model.records import HostRecord
from scheduler.model.report import Report, parse_broadcast
from scheduler.service.contacts import Contacts
from scheduler.service.replica import Replica

LOG = log.getLogger(__name__)

_WARNINGS_REMEMBERED = 1000


class Intake:
    def __init__(self, replica: Replica, contacts: Contacts) -> None:
        self._replica = replica
        self._contacts = contacts
        self._warned_of: set[str] = set()

    def parse(self, raw: object) -> Report:
        countable = self._replica.settings.countable_capabilities
        report, unknown = parse_broadcast(raw, countable)
        for key in unknown:
            # Once for each key: a whole fleet of newer nodes would drown the log.
            if key not in self._warned_of and len(self._warned_of) < _WARNINGS_REMEMBERED:
                self._warned_of.add(key)
                LOG.warning("Ignoring the unknown key %s in reports, first of %s", key, report.name)
        return report

    def receive(self, reports: Iterable[Report], direct: bool) -> None:
        """Take reports in order of arrival. `direct` ones did not come over the bus."""
        now = self._replica.clock()
        news: dict[str, list[Report]] = {}
        for report in reports:
            if direct or report.name in news or not self._pass_as_routine(report, now):
                news.setdefault(report.name, []).append(report)
        if news:
            self._write(news, now, direct)

    def receive_each(self, broadcasts: Sequence[Report]) -> None:
        """As `receive`, but one that trips over a defect here takes no other down with it."""
        try:
            self.receive(broadcasts, direct=False)
        except Unavailable:
            raise
        except Exception:
            if len(broadcasts) == 1:
                LOG.exception("Dropping a report of %s", broadcasts[0].name)
            else:
                for report in broadcasts:
                    self.receive_each([report])

    def _pass_as_routine(self, report: Report, now: float) -> bool:
        """Note a report that only shows its host to be alive, and say whether it was one."""
        host, contact = self._replica.table.get(report.name), self._contacts.known.get(report.name)
        if not host or not contact or contact.direct:
            return False
        # After a gap the ledger must learn the new seq, or another worker would take a late report.
        if not contact.is_followed_by(report):
            return False
        if self._listed_pending(report):
            return False
        if self._fold(host.record, contact, report, now) != host.record:
            return False
        self._contacts.note(contact.after(report, now, direct=False))
        return True

    def _write(self, news: dict[str, list[Report]], now: float, direct: bool) -> None:
        replica = self._replica
        returned = []
        with replica.transaction() as transaction:
            self._contacts.load(transaction.session, news)
            for name, reports in news.items():
                held = record = replica.record(name)
                contact = self._contacts.known.get(name, Contact(name))
                confirmed: set[str] = set()
                for report in reports:
                    if contact.outdates(report, now, replica.settings.host_timeout):
                        LOG.debug("Dropping an outdated report of %s", name)
                        continue
                    record = self._fold(record, contact, report, now)
                    contact = transaction.contacts[name] = contact.after(report, now, direct)
                    confirmed.update(self._listed_pending(report))
                transaction.changes.activated += confirmed
                if record != held:
                    transaction.changes.hosts.append(record)
                    if held.down or not held.report:
                        returned.append(name)
        self._contacts.known.update(transaction.contacts)
        for name in returned:
            LOG.info("Host %s is reporting", name)

    def _fold(self, record: HostRecord, contact: Contact, report: Report, now: float) -> HostRecord:
        replica = self._replica
        host = replica.table.get(report.name)
        claims = host.portions() if host else ()
        if contact.repeats(report) and report.content() == record.report:
            # Another worker got there first, and settled it against the claims of that moment.
            record = replace(record, down=False)
        else:
            countable = replica.table.countable
            record = with_broadcast(record, report, claims, countable, replica.revision + 1)
        return with_absences(record, claims, now, replica.settings.claim_timeout)

    def _listed_pending(self, report: Report) -> list[str]:
        """The pending claims that a report confirms by listing their instances."""
        confirmed = []
        for uuid in report.instances or ():
            here = [claim for claim in self._replica.claims_of(uuid) if claim.host == report.name]
            # An instance that is resized in place is listed in its old size too.
            confirmed += [claim.id for claim in here[:1] if claim.state == "pending"]
        return confirmed
