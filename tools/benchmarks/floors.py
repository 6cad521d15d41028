"""The least that the bus can cost: plain oslo.messaging and plain kombu, doing nothing."""

import json
import threading
import uuid
from typing import Any

import kombu
import oslo_messaging
from oslo_config import cfg

from tests.support.broadcasts import FANOUT

_NO_OP = oslo_messaging.Target(exchange="floor", topic="no-op", server="floor", version="1.0")


def _transport(url: str) -> Any:
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[], default_config_dirs=[])
    return oslo_messaging.get_rpc_transport(conf, url)


def no_op_client(url: str) -> Any:
    return oslo_messaging.get_rpc_client(_transport(url), _NO_OP).prepare(server=None)


class NoOpServer:
    def __init__(self, url: str) -> None:
        self._url = url

    def start(self) -> None:
        transport = _transport(self._url)
        oslo_messaging.get_rpc_server(transport, _NO_OP, [self], executor="threading").start()

    def no_op(self, context: object) -> None:
        pass


class BareConsumer:
    """Parses each broadcast's envelope and message, and acknowledges nothing."""

    def __init__(self, port: int) -> None:
        self._connection = kombu.Connection("127.0.0.1", "guest", "guest", port=port)
        self._parsed = 0

    def start(self) -> None:
        exchange = kombu.Exchange(FANOUT, "fanout", durable=False, auto_delete=True)
        queue = kombu.Queue(uuid.uuid4().hex, exchange, durable=False, exclusive=True)
        self._connection.Consumer(queue, on_message=self._parse, no_ack=True).consume()
        threading.Thread(target=self._drain, daemon=True).start()

    def parsed(self) -> int:
        return self._parsed

    def _drain(self) -> None:
        while True:
            self._connection.drain_events()

    def _parse(self, message: Any) -> None:
        json.loads(json.loads(message.body)["oslo.message"])
        self._parsed += 1
