"""How every connection to the broker is set up: oslo.messaging's own, and those we use with kombu.

oslo.messaging turns the URL and the options into a kombu connection only inside its driver. So this
extends the driver's class, and is the one place that relies on its insides.
"""

import copy
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import amqp
import kombu
import kombu.exceptions
import oslo_messaging
from oslo_messaging._drivers import common, impl_rabbit

from scheduler.bus.queue_kinds import explaining_mismatch
from scheduler.bus.url import address
from scheduler.errors import InvalidConfig

#: What kombu and py-amqp raise when the broker is out of reach, or turns us away.
FAILURES = (OSError, amqp.AMQPError, kombu.exceptions.KombuError)


class Connections:
    def __init__(self, transport: Any) -> None:
        """From here on, `transport` makes its connections in the same way."""
        self._pool = transport._driver._connection_pool
        self._pool.connection_cls = _DriverConnection
        #: `[oslo_messaging_rabbit]`, overridden by the URL's query.
        self.options = self._pool.conf.oslo_messaging_rabbit

    def unopened(self, **changes: Any) -> "KombuConnection":
        made = _Unopened(self._pool.conf, self._pool.url, common.PURPOSE_LISTEN)
        return KombuConnection(**made.connection.info() | changes)


class KombuConnection(kombu.Connection):  # type: ignore[misc]
    def open(self) -> None:
        """Try each host once. If none will do, say what is wrong with each."""
        if not self.alt:
            self.ensure_connection(max_retries=0)
            return
        causes = []
        for url in self.alt:
            self.switch(url)
            host = self.host
            try:
                self.ensure_connection(max_retries=0)
                return
            except FAILURES as problem:
                causes.append(f"{host}: {problem}")
        raise kombu.exceptions.OperationalError("; ".join(sorted(causes)))

    def _init_params(self, *, hostname: str, ssl: Any, **others: Any) -> None:
        if isinstance(ssl, dict) and "server_hostname" in ssl:
            # kombu would expect the first host's name in the certificates of all the others.
            ssl = ssl | {"server_hostname": hostname}
        super()._init_params(hostname=hostname, ssl=ssl, **others)


class _DriverConnection(impl_rabbit.Connection):  # type: ignore[misc]
    connection: Any

    def __init__(self, conf: Any, url: Any, purpose: str, retry: int | None = None) -> None:
        # The driver shuffles the hosts in place, while other threads read them.
        url = copy.copy(url)
        url.hosts = list(url.hosts)
        super().__init__(conf, url, purpose, retry)

    def ensure_connection(self) -> None:
        if not isinstance(self.connection, KombuConnection):
            self.connection = KombuConnection(**self.connection.info())
        self._try_every_host(self.max_retries)
        super().ensure_connection()

    def ensure(self, method: Callable[[], object], retry: int | None = None, **options: Any) -> Any:
        if self._try_every_host(retry):
            super().ensure_connection()
        try:
            return super().ensure(explaining_mismatch()(method), retry, **options)
        except oslo_messaging.MessageDeliveryFailure as failure:
            if isinstance(failure.__context__, InvalidConfig):
                raise failure.__context__ from None
            raise

    def _try_every_host(self, retry: int | None) -> bool:
        """Whether it had to connect. Told not to retry, the driver would give up after one host."""
        if retry != 0 or self.connection.connected:
            return False
        self._set_current_channel(None)
        self.connection.open()
        return True

    def _transform_transport_url(self, url: Any, host: Any, **_: str) -> str:
        # The driver leaves a password's / bare. kombu then takes what precedes it for a port, and
        # quotes that in its error.
        user, password, virtual_host = (
            quote(part or "", safe="") for part in (host.username, host.password, url.virtual_host)
        )
        return f"amqp://{user}:{password}@{address(host)}/{virtual_host}"


class _Unopened(_DriverConnection):
    def ensure_connection(self) -> None:
        pass
