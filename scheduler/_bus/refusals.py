"""Keeps a queue that the broker refuses from stopping the other consumers of its connection.

The driver declares all of them before it starts any, and gives up at the first refusal.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import amqp


class RefusableConsumer:
    """Stands in for one of the driver's consumers. Once refused, it sits out until `retry`."""

    def __init__(self, consumer: Any, refusals: "dict[RefusableConsumer, Exception]") -> None:
        self._consumer = consumer
        self._refusals = refusals

    def __getattr__(self, name: str) -> Any:
        return getattr(self._consumer, name)

    def declare(self, connection: Any) -> None:
        if self not in self._refusals:
            with self._noting_refusal():
                self._consumer.declare(connection)

    def consume(self, connection: Any, tag: int) -> None:
        if self not in self._refusals:
            with self._noting_refusal():
                self._consumer.consume(connection, tag)

    def retry(self, connection: Any) -> None:
        """On a channel of its own, since a refusal ends all the consumers of a channel."""
        channel = connection.connection.channel()
        aside = SimpleNamespace(
            channel=channel,
            connection=connection.connection,
            connection_id=connection.connection_id,
        )
        with self._noting_refusal():
            self._consumer.declare(aside)
            # Another's exclusive consumer shows only now. What comes goes back on closing.
            channel.basic_consume(self.queue_name, callback=lambda _: None)
            channel.close()
            del self._refusals[self]
            return
        channel.close()  # py-amqp has opened it again

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        exchange = self._consumer.exchange
        try:
            yield
        except amqp.ChannelError as refusal:
            self._refusals.setdefault(self, refusal)
            # The driver may have fallen back to a transient one, and would keep to it for good.
            self._consumer.exchange = exchange
