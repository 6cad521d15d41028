"""Keeps a node that chatters from taking the time of the others.

Reports are snapshots, so of those that come too fast only the newest need be read.
"""

from collections.abc import Iterable

from oslo_log import log

from scheduler._bus.broadcast import Broadcast
from scheduler._model.meter import Meter

LOG = log.getLogger(__name__)

# Each report puts its sender in debt for a time. One that owes more than the credit has to wait.
_COST_S = 0.5
_BYTES_FOR_A_SECOND = 200_000
_MOST_COST_S = 5
_CREDIT_S = 10
_FORGET_EVERY_S = 60


class Pacer:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._owes_until: dict[str, float] = {}
        self._held: dict[str, Broadcast] = {}
        self._warned_of: set[str] = set()
        self._next_forgetting = 0.0

    def admit(self, arrived: Iterable[Broadcast], now: float) -> list[Broadcast]:
        """Those to read now, including any that have waited long enough."""
        if now >= self._next_forgetting:
            self._forget(now)
        waiting, self._held = self._held.values(), {}
        admitted = []
        for broadcast in (*waiting, *arrived):
            sender = broadcast.sender
            owes_until = max(now, self._owes_until.get(sender, now))
            if owes_until - now <= _CREDIT_S:
                cost = min(_COST_S + broadcast.size / _BYTES_FOR_A_SECOND, _MOST_COST_S)
                self._owes_until[sender] = owes_until + cost
                admitted.append(broadcast)
            else:
                self._hold(sender, broadcast)
        return admitted

    def _hold(self, sender: str, broadcast: Broadcast) -> None:
        if sender in self._held:
            self._meter.count("dropped_broadcasts", "too_fast")
        if not broadcast.is_older_than(self._held.get(sender, broadcast)):
            self._held[sender] = broadcast
        if sender not in self._warned_of:
            self._warned_of.add(sender)
            LOG.warning("Reports of %r come too fast: reading only the newest", sender)

    def _forget(self, now: float) -> None:
        self._owes_until = {name: until for name, until in self._owes_until.items() if until > now}
        self._warned_of &= self._owes_until.keys()
        self._next_forgetting = now + _FORGET_EVERY_S
