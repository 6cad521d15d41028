"""One broker, reached through oslo.messaging and through kombu with the same settings."""

import contextlib
import ssl
import threading
from typing import Any
from urllib.parse import quote

import amqp
import kombu
import kombu.exceptions
import oslo_messaging
from oslo_config import cfg, types

from scheduler.errors import InvalidConfig, Unavailable

#: What kombu and py-amqp raise when the broker is out of reach, or turns us away.
FAILURES = (OSError, amqp.AMQPError, kombu.exceptions.KombuError)

_PATIENCE_S = 2
_CLOSE_S = 0.5


class Broker:
    def __init__(self, conf: cfg.ConfigOpts, url: str) -> None:
        try:
            self._url = oslo_messaging.TransportURL.parse(conf, url)
            if self._url.transport != "rabbit":
                raise ValueError
        except (oslo_messaging.InvalidTransportURL, ValueError):
            # Their messages quote the URL, password and all.
            raise InvalidConfig(
                "transport_url: must be like rabbit://USER:PASSWORD@HOST:5672/"
            ) from None
        self._hosts = self._url.hosts or [
            oslo_messaging.TransportHost("localhost", None, "guest", "guest")
        ]
        self.name = ",".join(map(_address, self._hosts))
        try:
            self.transport = oslo_messaging.get_rpc_transport(conf, self._url)
        except (cfg.Error, ValueError, oslo_messaging.DriverLoadFailure) as problem:
            cause = getattr(problem, "ex", problem)
            raise InvalidConfig(f"transport_url or [oslo_messaging_rabbit]: {cause}") from None
        # By default the wait between reconnections grows to 30 s, long after the broker is back.
        conf.set_default("rabbit_interval_max", 2, "oslo_messaging_rabbit")
        self._options = conf.oslo_messaging_rabbit

    def connect(self, heartbeat: int = 0, patience: float = _PATIENCE_S) -> kombu.Connection:
        """An open kombu connection to the first of the broker's hosts that answers."""
        for host in self._hosts[:-1]:
            with contextlib.suppress(*FAILURES):
                return self._connect(host, heartbeat, patience)
        return self._connect(self._hosts[-1], heartbeat, patience)

    def unavailable(self, cause: object) -> Unavailable:
        return Unavailable(f"the broker at {self.name} cannot be used: {cause}")

    def close(self) -> None:
        # An idle transport takes up to 5 s to notice, which its owner need not sit through.
        closing = threading.Thread(target=self.transport.cleanup, daemon=True)
        closing.start()
        closing.join(_CLOSE_S)

    def _connect(self, host: Any, heartbeat: int, patience: float) -> kombu.Connection:
        login = f"{quote(host.username or '', safe='')}:{quote(host.password or '', safe='')}"
        connection = kombu.Connection(
            f"amqp://{login}@{_address(host)}/{quote(self._url.virtual_host or '', safe='')}",
            ssl=self._tls(host.hostname),
            login_method=self._option("rabbit_login_method"),
            heartbeat=heartbeat,
            connect_timeout=_PATIENCE_S,
            transport_options={"read_timeout": patience, "write_timeout": patience},
        )
        connection.ensure_connection(max_retries=0)
        return connection

    def _tls(self, hostname: str) -> Any:
        if not types.Boolean()(self._option("ssl")):
            return False
        names = {"keyfile": "ssl_key_file", "certfile": "ssl_cert_file", "ca_certs": "ssl_ca_file"}
        tls = {key: self._option(name) for key, name in names.items() if self._option(name)}
        if "ca_certs" in tls:
            tls |= {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": hostname}
        return tls or True

    def _option(self, name: str) -> Any:
        """As in oslo.messaging, the URL's query overrides the configuration."""
        return self._url.query.get(name, self._options[name])


def _address(host: Any) -> str:
    name = host.hostname or "localhost"
    return f"{f'[{name}]' if ':' in name else name}:{host.port or 5672}"
