"""How every connection to the broker is set up: oslo.messaging's own, and those we use with kombu.

oslo.messaging turns the URL and the options into a kombu connection only inside its driver, so this
extends the driver's own class.
"""

import copy
import functools
import os
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import amqp
import kombu
import kombu.exceptions
import oslo_messaging
from oslo_messaging._drivers import common, impl_rabbit

from scheduler._bus.options import address, explaining_mismatch
from scheduler.errors import InvalidConfig

#: What kombu and py-amqp raise when the broker is out of reach, or turns us away.
FAILURES = (OSError, amqp.AMQPError, kombu.exceptions.KombuError)

_DAY_S = 86_400
_READ_AHEAD_BYTES = 8192
_SHORTEST_POLL_S = 0.25
_HEADER_FRAME = 2
# A header is a class and a size, and then flags that say which properties follow.
_FLAGS_AT, _NO_FLAGS = 12, bytes(2)


class Connections:
    def __init__(self, transport: Any) -> None:
        """From here on, `transport` makes its connections in the same way."""
        self._pool = transport._driver._connection_pool
        self._pool.connection_cls = DriverConnection
        #: `[oslo_messaging_rabbit]`, overridden by the URL's query.
        self.options = self._pool.conf.oslo_messaging_rabbit

    def unopened(self, **changes: Any) -> Any:
        made = _Unopened(self._pool.conf, self._pool.url, common.PURPOSE_LISTEN)
        return _Failover(**made.connection.info() | changes)


class _Failover(kombu.Connection):  # type: ignore[misc]
    """Each attempt to connect tries every host once, in the order of the failover strategy.

    With one host to an attempt, a send that must not retry would fail at a dead one. And the
    driver's consumers move on by three hosts between attempts, so among three they would stay put.
    """

    _switched_to: str | None = None

    def switch(self, conn_str: str) -> None:
        super().switch(conn_str)
        self._switched_to = conn_str

    def _establish_connection(self) -> Any:
        connection = self._reach_any_host()
        _read_ahead(connection.transport)
        connection.on_inbound_frame = functools.partial(_leniently, connection.on_inbound_frame)
        return connection

    def _reach_any_host(self) -> Any:
        if not self.alt:
            return super()._establish_connection()
        causes: dict[str, str] = {}
        while len(causes) < len(set(self.alt)):
            if (url := self._switched_to or self.alt[0]) in causes:
                self.maybe_switch_next()
                continue
            host = self.host
            try:
                return super()._establish_connection()
            except FAILURES as problem:
                causes[url] = f"{host}: {problem}"
        raise ConnectionError("; ".join(sorted(causes.values())))

    def _init_params(self, **params: Any) -> None:
        if tls := params["ssl"]:
            # The driver has the name checked only with ssl_ca_file, and without that file some
            # values of ssl_version check nothing. kombu would expect the first host's name of all.
            checks = {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": params["hostname"]}
            params["ssl"] = (tls if isinstance(tls, dict) else {}) | checks
        super()._init_params(**params)


def _read_ahead(transport: Any) -> None:
    """py-amqp keeps what it reads in excess, but asks for so little that a message takes 9 reads.

    Each is two system calls, and then a wait for the GIL.
    """
    receive = transport._quick_recv
    transport._quick_recv = lambda size: receive(max(size, _READ_AHEAD_BYTES))


def _leniently(take: Callable[[Any], object], frame: tuple[int, int, bytes]) -> object:
    """The broker passes on properties that py-amqp cannot decode. Such a message comes without."""
    kind, channel, content = frame
    try:
        return take(frame)
    except Exception:
        if kind != _HEADER_FRAME:
            raise
        return take((kind, channel, content[:_FLAGS_AT] + _NO_FLAGS))


class DriverConnection(impl_rabbit.Connection):  # type: ignore[misc]
    connection: Any
    _timeout_set: tuple[object, float | None] | None = None

    def __init__(self, conf: Any, url: Any, purpose: str, retry: int | None = None) -> None:
        # The driver shuffles the hosts in place, while other threads read them.
        url = copy.copy(url)
        url.hosts = list(url.hosts)
        super().__init__(conf, url, purpose, retry)

    def ensure_connection(self) -> None:
        if not isinstance(self.connection, _Failover):
            self.connection = _Failover(**self.connection.info())
        super().ensure_connection()

    def set_transport_socket_timeout(self, timeout: float | None = None) -> None:
        # The driver sets it before and after each reply, to what it is already.
        if self._timeout_set != (self.channel, timeout):
            super().set_transport_socket_timeout(timeout)
            self._timeout_set = self.channel, timeout

    def consume(self, timeout: float) -> None:
        # After each message the driver would wake in 1, 2, 4... ms, for work that RPC never has.
        super().consume(max(timeout, _SHORTEST_POLL_S))

    def ensure(self, method: Callable[[], object], **options: Any) -> None:
        """Getting ready to retry costs more than most methods do, so it waits for a failure."""
        if self.channel is not None and self._initial_pid == os.getpid():
            try:
                method()
                return
            except common.Timeout:
                raise
            except Exception as problem:
                method = _failing_once(problem, method)
        try:
            super().ensure(explaining_mismatch()(method), **options)
        except oslo_messaging.MessageDeliveryFailure as failure:
            # The driver has closed its channel. If that was kombu's default one, as it is after a
            # reconnection, kombu would hand it out again for ever.
            self.connection.collect()
            if isinstance(failure.__context__, InvalidConfig):
                raise failure.__context__ from None
            raise

    def notify_send(self, exchange_name: str, topic: str, msg: Any, **options: Any) -> None:
        # With no listener, the queue that the driver makes for notifications would grow for ever.
        exchange = kombu.Exchange(
            exchange_name, "topic", durable=self.durable, auto_delete=self.amqp_auto_delete
        )
        publish, retry = self._publish_and_creates_default_queue, options.get("retry")
        self._ensure_publishing(publish, exchange, msg, topic, timeout=_DAY_S, retry=retry)

    def _transform_transport_url(self, url: Any, host: Any, **_: str) -> str:
        # The driver leaves a password's / bare. kombu then takes what precedes it for a port, and
        # quotes that in its error.
        user, password, virtual_host = (
            quote(part or "", safe="") for part in (host.username, host.password, url.virtual_host)
        )
        return f"amqp://{user}:{password}@{address(host)}/{virtual_host}"


def _failing_once(problem: Exception, method: Callable[[], object]) -> Callable[[], object]:
    problems = [problem]

    def replay() -> object:
        if problems:
            raise problems.pop()
        return method()

    return replay


class _Unopened(DriverConnection):
    def ensure_connection(self) -> None:
        pass
