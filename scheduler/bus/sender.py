"""Sends calls and broadcasts, each with a deadline.

Every call is safe to repeat, so one that gets no answer is sent again. A message lives on the
broker only as long as its sender waits, so an abandoned call does not run when a worker returns.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import oslo_messaging

from scheduler import errors
from scheduler.bus import topics
from scheduler.bus.broker import FAILURES, Broker
from scheduler.bus.presence import Presence
from scheduler.errors import SchedulerError, Unavailable

_FIRST_WAIT_S = 3.0
_PAUSE_S = 0.2
_AT_LEAST_ONCE = oslo_messaging.TransportOptions(at_least_once=True)


class _NoAnswer(Exception):
    pass


class Sender:
    def __init__(self, broker: Broker, timeout: float, patience: float) -> None:
        """Give up after `timeout` seconds in all, or `patience` seconds of evident outage."""
        self._broker = broker
        self._timeout = timeout
        self._patience = patience
        self._presence = Presence(broker)
        target = oslo_messaging.Target(exchange=topics.EXCHANGE, version=topics.VERSION)
        self._client = oslo_messaging.get_rpc_client(
            broker.transport, target, retry=0, transport_options=_AT_LEAST_ONCE
        )

    def call(
        self,
        context: Mapping[str, Any],
        aggregates: Sequence[str | None],
        method: str,
        arguments: Mapping[str, Any],
    ) -> Any:
        """Call the first of `aggregates` that has a worker. None stands for any worker."""

        def attempt(seconds: float) -> Any:
            for topic in map(topics.topic_of, aggregates):
                if self._presence.is_served(topic):
                    client = self._client.prepare(topic=topic, timeout=seconds)
                    return client.call(dict(context), method, **arguments)
            whom = f"aggregate {aggregates[0]!r}" if aggregates[0] else "any aggregate"
            raise Unavailable(f"no worker serves {whom}")

        return self._persist(method, attempt)

    def broadcast(self, context: Mapping[str, Any], report: object) -> None:
        client = self._client.prepare(topic=topics.CAPABILITIES, fanout=True)
        method = "update_capabilities"
        self._persist(method, lambda _: client.cast(dict(context), method, report=report))

    def close(self) -> None:
        self._presence.close()

    def _persist(self, method: str, attempt: Callable[[float], Any]) -> Any:
        deadline = time.monotonic() + self._timeout
        allowed, give_up = _FIRST_WAIT_S, None
        while (left := deadline - time.monotonic()) > 0:
            try:
                return self._within(min(allowed, left), attempt)
            except _NoAnswer:
                allowed, give_up = allowed * 2, None
            except Unavailable:
                give_up = give_up or min(deadline, time.monotonic() + self._patience)
                if time.monotonic() + 2 * _PAUSE_S >= give_up:
                    raise
                time.sleep(_PAUSE_S)
        raise Unavailable(f"{method} got no answer within {self._timeout:g} s")

    def _within(self, seconds: float, attempt: Callable[[float], Any]) -> Any:
        # On a thread, because oslo.messaging overruns its timeout while it reconnects.
        outcome: Future[Any] = Future()
        threading.Thread(target=self._run, args=(attempt, seconds, outcome), daemon=True).start()
        if not wait([outcome], seconds).done:
            raise _NoAnswer
        return outcome.result()

    def _run(self, attempt: Callable[[float], Any], seconds: float, outcome: Future[Any]) -> None:
        try:
            outcome.set_result(attempt(seconds))
        except Exception as problem:
            outcome.set_exception(self._translate(problem))

    def _translate(self, problem: Exception) -> Exception:
        if isinstance(problem, oslo_messaging.MessagingTimeout):
            return _NoAnswer()
        if isinstance(problem, oslo_messaging.RemoteError):
            kind = getattr(errors, problem.exc_type or "", None)
            if isinstance(kind, type) and issubclass(kind, SchedulerError):
                return kind(problem.value)
            return SchedulerError(f"the worker raised {problem.exc_type}: {problem.value}")
        if isinstance(
            problem,
            (oslo_messaging.MessagingException, oslo_messaging.MessageUndeliverable, *FAILURES),
        ):
            return Unavailable(f"the broker at {self._broker.name} cannot be used: {problem}")
        return problem
