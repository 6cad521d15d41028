"""Short notes to every process that listens, such as the call for agents to report.

Each listener has an exclusive classic queue, which a broker allows whatever kinds it denies.
"""

import contextlib
import random
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import amqp
from oslo_log import log
from pydantic import BaseModel, Field, ValidationError

from scheduler._bus import topics
from scheduler._bus.broker import Broker
from scheduler._bus.connection import FAILURES
from scheduler.errors import InvalidConfig

LOG = log.getLogger(__name__)

Note = TypeVar("Note", bound=BaseModel)

_NOTES_KEPT = 1000
# The answers are spread out, so that calls are served in between.
_ANSWERS_IN_A_SECOND = 1000
_SHORTEST_SPREAD_S, _LONGEST_SPREAD_S = 0.5, 30
_HEARTBEAT_S = 60
_IDLE_S = 1
_RECONNECT_S = 2


def subscribe(channel: Any, exchange: str, kind: type[Note], take: Callable[[Note], None]) -> None:
    """`take` is called while the channel's connection is being read."""

    def on_message(message: Any) -> None:
        with contextlib.suppress(ValidationError):  # a later release may have other notes
            take(kind.model_validate_json(message.body))

    queue = f"{exchange}_{uuid.uuid4().hex}"
    arguments = {"x-queue-type": "classic", "x-max-length": _NOTES_KEPT}
    _declare(channel, exchange)
    channel.queue_declare(queue, exclusive=True, arguments=arguments)
    channel.queue_bind(queue, exchange)
    channel.basic_consume(queue, no_ack=True, callback=on_message)


def publish(channel: Any, exchange: str, note: BaseModel) -> None:
    _declare(channel, exchange)
    message = amqp.Message(note.model_dump_json(), content_type="application/json")
    # That is the answer if one listener leaves just then. The others have the note.
    with contextlib.suppress(amqp.exceptions.MessageNacked):
        channel.basic_publish(message, exchange)


def _declare(channel: Any, exchange: str) -> None:
    channel.exchange_declare(exchange, "fanout", durable=False, auto_delete=False)


class _Call(BaseModel):
    #: The seconds in which to answer.
    within: float = Field(ge=0, le=_LONGEST_SPREAD_S)


def call(connection: Any, hosts: int) -> None:
    within = min(max(hosts / _ANSWERS_IN_A_SECOND, _SHORTEST_SPREAD_S), _LONGEST_SPREAD_S)
    try:
        with connection.channel() as channel:
            publish(channel, topics.ROLL_CALL, _Call(within=within))
    except amqp.AccessRefused as problem:
        LOG.warning("Cannot ask the agents to report: %s", problem)


@contextlib.contextmanager
def listening(broker: Broker, answer: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, `answer` is called from another thread whenever a report is wanted."""
    stop = threading.Event()
    arguments = broker, answer, stop
    threading.Thread(target=_keep_listening, args=arguments, name="roll call", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _keep_listening(broker: Broker, answer: Callable[[], None], stop: threading.Event) -> None:
    calls: list[_Call] = []
    while not stop.is_set():
        try:
            _listen(broker, calls, answer, stop)
            return
        except (*FAILURES, InvalidConfig, UnicodeError):
            # The reports fail too, and say why. A call may be missed meanwhile.
            calls[:] = [_Call(within=_SHORTEST_SPREAD_S)]
            stop.wait(_RECONNECT_S * random.uniform(0.5, 1))


def _listen(
    broker: Broker, calls: list[_Call], answer: Callable[[], None], stop: threading.Event
) -> None:
    connection = broker.connect(_HEARTBEAT_S)
    try:
        subscribe(connection.channel(), topics.ROLL_CALL, _Call, calls.append)
        while not stop.is_set():
            if calls:
                stop.wait(random.uniform(0, calls[-1].within))
                # Workers that return together each call, and one answer reaches them all.
                with contextlib.suppress(TimeoutError):
                    while not stop.is_set():
                        connection.drain_events(timeout=0.001)
                calls.clear()
                answer()
            with contextlib.suppress(TimeoutError):
                connection.drain_events(timeout=_IDLE_S)
            connection.heartbeat_check()
        connection.release()
    except amqp.AccessRefused as problem:
        LOG.info("This login may not hear the workers ask for reports: %s", problem)
    finally:
        connection.collect()
