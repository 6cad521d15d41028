"""Short notes to every process that listens, as plain JSON.

Each listener has an exclusive classic queue, which a broker allows whatever kinds it denies.
"""

import contextlib
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import amqp
from pydantic import BaseModel, ValidationError

Note = TypeVar("Note", bound=BaseModel)

_NOTES_KEPT = 1000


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
