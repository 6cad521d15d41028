"""When a host was last heard, and which of its reports are too old to believe."""

from dataclasses import dataclass, replace

from scheduler.model.report import Report

_BOOTS_REMEMBERED = 32


@dataclass(frozen=True, slots=True)
class Contact:
    host: str
    heard_at: float = 0.0
    boot_id: str | None = None
    seq: int | None = None
    replaced_boots: tuple[str, ...] = ()
    #: Its publisher writes to the ledger itself, so no report is missed for want of a listener.
    direct: bool = False

    def outdates(self, report: Report, now: float, host_timeout: float) -> bool:
        # What seemed old is believed again once what seemed newer has stopped.
        is_current = now - self.heard_at < host_timeout / 3
        if report.boot_id != self.boot_id:
            return is_current and report.boot_id in self.replaced_boots
        is_lower = self.seq is not None and report.seq is not None and report.seq < self.seq
        # With no boot_id, that is the only sign of a publisher that restarted.
        return is_lower and (is_current or self.boot_id is not None)

    def is_followed_by(self, report: Report) -> bool:
        """Whether the report is this one again or the very next, so none between can be late."""
        if report.boot_id != self.boot_id:
            return False
        return report.seq is None or (self.seq is not None and 0 <= report.seq - self.seq <= 1)

    def repeats(self, report: Report) -> bool:
        return report.seq is not None and (report.boot_id, report.seq) == (self.boot_id, self.seq)

    def after(self, report: Report, now: float, direct: bool) -> "Contact":
        heard = replace(self, heard_at=now, direct=direct)
        if report.boot_id == self.boot_id:
            return heard if report.seq is None else replace(heard, seq=report.seq)
        if report.boot_id is None:
            return heard
        boots = (*self.replaced_boots, self.boot_id)
        replaced = tuple(boot for boot in boots if boot and boot != report.boot_id)
        return replace(
            heard,
            boot_id=report.boot_id,
            seq=report.seq,
            replaced_boots=replaced[-_BOOTS_REMEMBERED:],
        )

    def merged(self, stored: "Contact") -> "Contact":
        """The later of this and the ledger's copy, which always has the newest boot."""
        if stored.boot_id != self.boot_id:
            return stored
        if self.boot_id is None:
            return max(stored, self, key=lambda contact: contact.heard_at)
        seq = max((seq for seq in (self.seq, stored.seq) if seq is not None), default=None)
        return replace(stored, seq=seq, heard_at=max(self.heard_at, stored.heard_at))
