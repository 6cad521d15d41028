"""Checks the TLS files at the start. OpenSSL would fail at each connection, and name no file."""

import ssl
from collections.abc import Callable
from typing import Any, NoReturn

from scheduler.errors import InvalidConfig


def check_files(options: Any) -> None:
    if not options.ssl:
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if options.ssl_ca_file:
        _load("ssl_ca_file", lambda: context.load_verify_locations(options.ssl_ca_file))
    if options.ssl_cert_file:
        files = options.ssl_cert_file, options.ssl_key_file or None
        _load("ssl_cert_file or ssl_key_file", lambda: context.load_cert_chain(*files, _refuse))


def _load(names: str, load: Callable[[], None]) -> None:
    try:
        load()
    except (OSError, ValueError) as problem:
        raise InvalidConfig(f"[oslo_messaging_rabbit] {names}: cannot be used: {problem}") from None


def _refuse() -> NoReturn:
    # OpenSSL would ask on the terminal, for every connection.
    raise ValueError("the key has a passphrase, and oslo.messaging has no option for one")
