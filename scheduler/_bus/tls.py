"""Checks the TLS options at the start. OpenSSL would fail at each connection, and name no file."""

import ssl
from collections.abc import Callable
from typing import Any, NoReturn

from oslo_config import cfg

from scheduler._config.files import place_of
from scheduler._config.validation import RABBIT
from scheduler.errors import InvalidConfig

_OF_TLS = (
    "ssl_ca_file",
    "ssl_cert_file",
    "ssl_key_file",
    "ssl_version",
    "tls_minimum_version",
    "tls_maximum_version",
)


def check(conf: cfg.ConfigOpts, url: Any, options: Any) -> None:
    """`options` are those of `conf`, as the query of `url` overrides them."""

    def bad(name: str, cause: object) -> InvalidConfig:
        place = "transport_url: " if name in url.query else place_of(conf, RABBIT, name)
        return InvalidConfig(f"{place}[{RABBIT}] {name}: {cause}")

    def load(name: str, loader: Callable[[], object]) -> None:
        try:
            loader()
        except (OSError, ValueError) as problem:
            raise bad(name, f"cannot be used: {problem}") from None

    if not options.ssl:
        given = [name for name in _OF_TLS if options[name]]
        # Deployment tools write the files' names in any case, and then say ssl = false.
        if given and not ("ssl" in url.query or place_of(conf, RABBIT, "ssl")):
            raise bad(given[0], "has no effect without ssl = true; for no TLS, say ssl = false")
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if options.ssl_ca_file:
        load("ssl_ca_file", lambda: context.load_verify_locations(options.ssl_ca_file))
    if certificate := options.ssl_cert_file:
        # That only reads the certificates, so whatever fails after it is the key's fault.
        load("ssl_cert_file", lambda: context.load_verify_locations(certificate))
        key = options.ssl_key_file or None
        load("ssl_key_file", lambda: context.load_cert_chain(certificate, key, _refuse))
    elif options.ssl_key_file:
        raise bad("ssl_key_file", "needs ssl_cert_file")


def _refuse() -> NoReturn:
    # OpenSSL would ask on the terminal, for every connection.
    raise ValueError("the key has a passphrase, and oslo.messaging has no option for one")
