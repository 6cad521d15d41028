"""One broker, reached through oslo.messaging and through kombu with the same settings."""

import threading
from typing import Any

import oslo_messaging
from oslo_config import cfg

from scheduler._bus.connection import Connections
from scheduler._bus.options import address, check_allowed, check_tls, parse_url
from scheduler.errors import InvalidConfig, Unavailable

_PATIENCE_S = 2
_CLOSE_S = 0.5
_DEFAULTS = {
    # The wait between reconnections would grow to 30 s, long after the broker is back.
    "rabbit_interval_max": 2,
    # Each command leaves a reply queue behind, which would stay for half an hour.
    "rabbit_transient_queues_ttl": 300,
}


class Broker:
    def __init__(self, conf: cfg.ConfigOpts, url: str) -> None:
        parsed = parse_url(conf, url)
        self.name = ",".join(map(address, parsed.hosts or [oslo_messaging.TransportHost()]))
        try:
            self.transport = oslo_messaging.get_rpc_transport(conf, parsed)
            for name, value in _DEFAULTS.items():
                conf.set_default(name, value, "oslo_messaging_rabbit")
            self._connections = Connections(self.transport)
            self._connections.unopened()  # most options are read, and checked, only here
        except (cfg.Error, ValueError, RuntimeError, oslo_messaging.DriverLoadFailure) as problem:
            cause = getattr(problem, "ex", problem)
            raise InvalidConfig(f"transport_url or [oslo_messaging_rabbit]: {cause}") from None
        check_tls(conf, parsed, self._connections.options)

    def connect(self, heartbeat: int = 0, patience: float = _PATIENCE_S) -> Any:
        """An open kombu connection to any of the broker's hosts that answers."""
        options = self._connections.options
        connection = self._connections.unopened(
            heartbeat=min(heartbeat, max(options.heartbeat_timeout_threshold, 0)),
            connect_timeout=_PATIENCE_S,
        )
        connection.transport_options |= {"read_timeout": patience, "write_timeout": patience}
        try:
            connection.ensure_connection(max_retries=0)
            check_allowed(connection, options)
        except BaseException:
            connection.collect()
            raise
        return connection

    def unavailable(self, cause: object) -> Unavailable:
        return Unavailable(f"the broker at {self.name} cannot be used: {cause}")

    def close(self) -> None:
        # An idle transport takes up to 5 s to notice, which its owner need not sit through.
        closing = threading.Thread(target=self.transport.cleanup, daemon=True)
        closing.start()
        closing.join(_CLOSE_S)
