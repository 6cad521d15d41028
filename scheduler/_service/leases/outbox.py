"""Hands the ledger's events to one worker at a time, until one says that they were sent."""

from typing import Any

from scheduler._service.leases.views import event_view
from scheduler._service.replica import Replica

_AT_ONCE = 200
#: If their sender dies, another worker sends them after this long.
_TURN_S = 5


class Outbox:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        #: The last change to a lease when nothing was left to send.
        self._empty_at: tuple[int, int] | None = None

    def take(self) -> list[dict[str, Any]]:
        replica = self._replica
        last_change = replica.readings, replica.leases_changed_at
        if self._empty_at == last_change:
            return []
        with replica.ledger.session() as session:
            sent, busy_until = session.events.outbox()
            if session.events.newest() <= sent:
                self._empty_at = last_change
        if self._empty_at == last_change or self._is_busy(busy_until):
            return []
        with replica.transaction() as transaction:
            events = transaction.session.events
            sent, busy_until = events.outbox()
            if self._is_busy(busy_until):
                return []
            if unsent := events.after(sent, _AT_ONCE):
                events.set_outbox(sent, replica.clock() + _TURN_S)
        return [event_view(*numbered) for numbered in unsent.items()]

    def mark_sent(self, cursor: int) -> None:
        with self._replica.transaction() as transaction:
            events = transaction.session.events
            events.set_outbox(max(cursor, events.outbox()[0]), 0)

    def _is_busy(self, until: float) -> bool:
        """A turn that ends far ahead was taken before the clock was set back."""
        return 0 < until - self._replica.clock() <= 2 * _TURN_S
