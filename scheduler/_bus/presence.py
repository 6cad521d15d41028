"""Asks the broker whether anybody consumes a topic.

A topic's queue outlives its workers, so a call to a deserted one would just wait out its timeout.
"""

import contextlib
import threading
import time
from typing import Any

import amqp

from scheduler._bus.broker import Broker
from scheduler._bus.connection import FAILURES

# Long enough to spare a busy caller most of the asking.
_TRUSTED_FOR_S = 0.1


class Presence:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._lock = threading.Lock()
        self._connection: Any = None
        self._channel: Any = None
        self._served_until: dict[str, float] = {}

    def is_served(self, topic: str) -> bool:
        """Raises one of `FAILURES` if the broker cannot say."""
        with self._lock:
            if time.monotonic() < self._served_until.get(topic, 0):
                return True
            try:
                served = self._consumers(topic) > 0
            except FAILURES:
                self._drop()
                raise
            if served:
                self._served_until[topic] = time.monotonic() + _TRUSTED_FOR_S
            return served

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                with contextlib.suppress(*FAILURES):
                    self._connection.release()
            self._drop()

    def _consumers(self, topic: str) -> int:
        self._connection = self._connection or self._broker.connect()
        self._channel = self._channel or self._connection.channel()
        try:
            return int(self._channel.queue_declare(topic, passive=True).consumer_count)
        except amqp.NotFound:
            return 0  # py-amqp reopens the channel that this closed

    def _drop(self) -> None:
        if self._connection is not None:
            self._connection.collect()
        self._connection = self._channel = None
