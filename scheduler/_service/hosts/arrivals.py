"""Reports as they arrive: checked, or known to be their host's last one again."""

import hashlib
from typing import NamedTuple

import pydantic_core
from oslo_log import log

from scheduler._model.amounts import Countable
from scheduler._model.contact import Stamp
from scheduler._model.input import limits
from scheduler._model.report import MAX_SEQ, Report, parse_broadcast

LOG = log.getLogger(__name__)

_WARNINGS_REMEMBERED = 1000


class Arrival(NamedTuple):
    #: Without its stamp.
    report: Report
    stamp: Stamp
    #: Of all that a broadcast said but its `seq`.
    digest: bytes | None = None


class Reader:
    """Needs no lock."""

    def __init__(self) -> None:
        self._warned_of: set[str] = set()

    def read(self, raw: object, countable: Countable, is_measured: bool = False) -> Arrival:
        report, unknown = parse_broadcast(raw, countable, is_measured)
        for key in unknown:
            # Once for each key: a whole fleet of newer nodes would drown the log.
            if key not in self._warned_of and len(self._warned_of) < _WARNINGS_REMEMBERED:
                self._warned_of.add(key)
                LOG.warning("Ignoring the unknown key %s in reports, first of %s", key, report.name)
        return Arrival(report.content(), Stamp(report.boot_id, report.seq))

    def read_json(self, raw: object, countable: Countable, last: Arrival | None) -> Arrival:
        """For what was decoded from JSON. If it is `last` again, it has that very report."""
        if not isinstance(raw, dict) or not (text := _without_seq(raw)):
            return self.read(raw, countable)
        digest = hashlib.blake2b(text, digest_size=16).digest()
        if last and last.digest == digest:
            return Arrival(last.report, Stamp(last.stamp.boot_id, raw.get("seq")), digest)
        report, stamp, _ = self.read(raw, countable, limits.is_plainly_small(text))
        return Arrival(report, stamp, digest)


def _without_seq(raw: dict[str, object]) -> bytes | None:
    """As text, in which 1, 1.0 and true differ. None if it takes a closer look."""
    seq = raw.get("seq")
    if seq is not None and not (type(seq) is int and 0 <= seq <= MAX_SEQ):
        return None
    try:
        return pydantic_core.to_json(raw | {"seq": None})
    except ValueError:
        return None
