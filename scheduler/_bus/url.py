"""Reads `transport_url`, in such a way that no error shows any part of its password."""

import contextlib
import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import oslo_messaging
from oslo_config import cfg

from scheduler._config.files import place_of
from scheduler._config.validation import RABBIT, own_options
from scheduler._model.input.parsing import suggest
from scheduler.errors import InvalidConfig

_ADDRESS = r"([\w.-]*|\[[\w:.%]+\])(:[0-9]+)?"
# Every host has a user and a password, or every host only a user, or none has either.
_LOGINS = ("[^,:]*:[^,]*@", "[^,:]*@", "")
_HOSTS = re.compile("|".join(f"{login}{_ADDRESS}(,({login}{_ADDRESS})?)*" for login in _LOGINS))
_OPTIONS = {name for section, name in own_options() if section == RABBIT}


def parse_url(conf: cfg.ConfigOpts, url: str) -> Any:
    parsed = None
    # A ValueError's message quotes what it took for a host or a port.
    with contextlib.suppress(ValueError):
        parsed = oslo_messaging.TransportURL.parse(conf, url) if _is_plain(url) else None
    if parsed and all(host.port is None or 0 < host.port < 2**16 for host in parsed.hosts):
        if not (cause := _slip_in_options(url)):
            return parsed
    else:
        cause = (
            "must be like rabbit://USER:PASSWORD@HOST:5672/VIRTUAL_HOST, with a USER:PASSWORD@ for "
            "each of several hosts, and any / , ? # @ % [ ] in a name or a password percent-encoded"
        )
    place = place_of(conf, "DEFAULT", "transport_url")
    is_configured = place and conf.transport_url == url
    raise InvalidConfig(f"{place if is_configured else ''}transport_url: {cause}")


def address(host: Any) -> str:
    name = host.hostname or "localhost"
    return f"{f'[{name}]' if ':' in name else name}:{host.port or 5672}"


def _is_plain(url: object) -> bool:
    """A bare separator in a password would turn its pieces into hosts, which messages do name."""
    if not (isinstance(url, str) and url.lstrip().lower().startswith("rabbit://")) or "#" in url:
        return False
    parts = urlsplit(url)
    return "@" not in parts.path + parts.query and bool(_HOSTS.fullmatch(parts.netloc))


def _slip_in_options(url: str) -> str | None:
    """oslo.messaging would connect without the option, and so perhaps without TLS."""
    parts = urlsplit(url)
    if any(name in _OPTIONS for name in re.findall(r"(\w+)=", parts.path)):
        return "needs a ? between the virtual host and the options"
    for name, value in parse_qsl(parts.query, keep_blank_values=True):
        if name not in _OPTIONS:
            slip = suggest(name, _OPTIONS, 0.6)
            return f"{name[:80]!r} is no option of [oslo_messaging_rabbit]{slip}"
        # OpenStack-Ansible writes `ssl_ca_file=` for the system's authorities.
        if not (value or name.startswith("ssl_")):
            return f"the option {name} needs a value"
    return None
