"""Hands the ledger's events to one worker at a time, until one says that they were sent."""

from scheduler._ledger.session import Session
from scheduler._model.results import LeaseEvent
from scheduler._service.committer import Committer
from scheduler._state.proposal import Proposal
from scheduler._state.state import State
from scheduler._state.views import event_view

_AT_ONCE = 200
#: If their sender dies, another worker sends them after this long.
_TURN_S = 5


class Outbox:
    def __init__(self, state: State, committer: Committer) -> None:
        self._state, self._committer = state, committer
        #: The last change to a lease when nothing was left to send.
        self._empty_at: tuple[int, int] | None = None

    def take(self) -> list[LeaseEvent]:
        state = self._state
        last_change = state.readings, state.leases_changed_at
        if self._empty_at == last_change:
            return []
        with state.history() as session:
            sent, busy_until = session.events.outbox()
            if session.events.newest() <= sent:
                self._empty_at = last_change
        if self._empty_at == last_change or self._is_busy(busy_until):
            return []
        return self._committer.commit(self._take_a_turn).result

    def mark_sent(self, cursor: int) -> None:
        def mark(session: Session) -> None:
            session.events.set_outbox(max(cursor, session.events.outbox()[0]), 0)

        self._committer.commit(lambda _: Proposal(None, write=mark))

    def _take_a_turn(self, state: State) -> Proposal[list[LeaseEvent]]:
        with state.history() as session:
            sent, busy_until = session.events.outbox()
            unsent = {} if self._is_busy(busy_until) else session.events.after(sent, _AT_ONCE)
        if not unsent:
            return Proposal([])
        views, until = [event_view(*one) for one in unsent.items()], state.clock() + _TURN_S
        return Proposal(views, write=lambda session: session.events.set_outbox(sent, until))

    def _is_busy(self, until: float) -> bool:
        """A turn that ends far ahead was taken before the clock was set back."""
        return 0 < until - self._state.clock() <= 2 * _TURN_S
