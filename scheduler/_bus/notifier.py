"""Sends events as oslo.messaging notifications, and says if the broker did not take one."""

import socket
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import oslo_messaging

from scheduler._bus import topics
from scheduler._bus.broker import Broker
from scheduler._bus.connection import FAILURES

_ENVELOPE = 2.0


class Notifier:
    def __init__(self, broker: Broker, names: Sequence[str]) -> None:
        self._broker = broker
        self._targets = [oslo_messaging.Target(topics.EXCHANGE, f"{name}.info") for name in names]
        self._publisher = f"scheduler.{socket.gethostname()}"

    def send(self, event: Mapping[str, Any]) -> None:
        message = {
            "message_id": event["id"],
            "publisher_id": self._publisher,
            "event_type": event["type"],
            "priority": "INFO",
            "payload": event,
            "timestamp": f"{datetime.fromisoformat(event['at']):%Y-%m-%d %H:%M:%S.%f}",
        }
        try:
            for target in self._targets:
                # oslo_messaging.Notifier only logs a failure, and gives each repeat a new id.
                self._broker.transport._send_notification(
                    target, {}, dict(message), _ENVELOPE, retry=0
                )
        except (oslo_messaging.MessagingException, *FAILURES) as problem:
            raise self._broker.unavailable(problem) from None
