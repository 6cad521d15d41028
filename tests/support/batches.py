"""Stages calls of one client so that they meet in one batch of the committer."""

import threading
from concurrent.futures import Future

from tests.support.waiting import wait_until


def in_background(call):
    outcome = Future()

    def run():
        try:
            outcome.set_result(call())
        except Exception as problem:
            outcome.set_exception(problem)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def queue_up(client, calls):
    """While another of its calls has the turn: start these, each behind the last."""
    turns, outcomes = client._backend._service._core.turns, []
    for call in calls:
        waiting = len(turns._queue)
        outcomes.append(in_background(call))
        wait_until(lambda waiting=waiting: len(turns._queue) > waiting)
    return outcomes
