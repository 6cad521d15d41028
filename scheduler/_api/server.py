"""Serves the routes on an address, if it is safe to."""

import socket
import ssl
import threading
from pathlib import Path

import uvicorn
from oslo_config import cfg
from oslo_log import log
from oslo_service import systemd

from scheduler import _config
from scheduler._api.app import HEADERS, make_app
from scheduler._api.gate import Tokens
from scheduler._client import Client
from scheduler._config.files import place_of
from scheduler._listening import Address
from scheduler.errors import InvalidConfig

LOG = log.getLogger(__name__)

# Longer than a call over the bus can take.
_LAST_CALLS_S = 35


class Server:
    """Listens from the moment that it is made, so `url` has the port that it got."""

    def __init__(self, conf: cfg.ConfigOpts, client: Client, bind: str | None = None) -> None:
        address = Address.of(bind or conf.api.bind)
        tokens, certificate, key = (_path(conf, f"{n}_file") for n in ("tokens", "cert", "key"))
        _check_exposure(conf, address)
        _check_certificate(conf, certificate, key)
        self._tokens = Tokens(tokens) if tokens else None
        self._server = uvicorn.Server(
            uvicorn.Config(
                make_app(client, self._tokens),
                log_config=None,
                access_log=bool(getattr(conf, "debug", False)),
                headers=list(HEADERS.items()),
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                ws="none",
                ssl_certfile=certificate,
                ssl_keyfile=key,
                timeout_graceful_shutdown=_LAST_CALLS_S,
            )
        )
        try:
            self._socket = socket.create_server((address.host, address.port), family=address.family)
        except OSError as problem:
            raise address.failure(problem) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        address = address._replace(port=self._socket.getsockname()[1])
        self.url = f"{'https' if certificate else 'http'}://{address}"

    def run(self, stop: threading.Event) -> None:
        """Serve until `stop`, then finish the calls in flight."""

        def watch() -> None:
            stop.wait()
            self._server.should_exit = True

        threading.Thread(target=watch, daemon=True).start()
        whom = "the holders of tokens" if self._tokens else "anybody here, as an operator"
        LOG.info("Serving %s to %s", self.url, whom)
        systemd.notify_once()
        with self._socket:
            self._server.run([self._socket])

    def reconfigure(self, conf: cfg.ConfigOpts) -> None:
        """Read the tokens again. The other options take a restart."""
        path = _path(conf, "tokens_file")
        if bool(path) != bool(self._tokens):
            raise InvalidConfig("to turn [api] tokens_file on or off takes a restart")
        if self._tokens and path:
            self._tokens.read(path)
        LOG.info("Only tokens are read again: certificates and access rules here take a restart")


def _path(conf: cfg.ConfigOpts, option: str) -> Path | None:
    return _config.path_of(conf, conf.api[option]) if conf.api[option] else None


def _check_exposure(conf: cfg.ConfigOpts, address: Address) -> None:
    api = conf.api
    if api.behind_tls_proxy and not api.tokens_file:
        # A proxy on this machine would make an operator of everybody who reaches it.
        place = place_of(conf, "api", "behind_tls_proxy")
        raise InvalidConfig(f"{place}[api] behind_tls_proxy needs tokens_file")
    if address.is_loopback:
        return
    if not api.tokens_file:
        raise InvalidConfig(f"{address} is not a loopback address, so it needs [api] tokens_file")
    if not (api.cert_file or api.behind_tls_proxy):
        raise InvalidConfig(
            f"{address} is not a loopback address, so tokens would cross the network in the clear: "
            "set [api] cert_file, or behind_tls_proxy = true if a proxy serves HTTPS"
        )


def _check_certificate(conf: cfg.ConfigOpts, certificate: Path | None, key: Path | None) -> None:
    place = place_of(conf, "api", "cert_file" if certificate else "key_file")
    if key and not certificate:
        raise InvalidConfig(f"{place}[api] key_file needs cert_file")
    try:
        if certificate:
            # A key with a password would be asked for on a terminal that a daemon does not have.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, lambda: "")
    except OSError as problem:
        files = " and ".join(str(path) for path in (certificate, key) if path)
        is_content = isinstance(problem, ssl.SSLError)
        cause = "must be a certificate and its key, in PEM" if is_content else problem.strerror
        raise InvalidConfig(f"{place}[api] cert_file and key_file: {files}: {cause}") from None
