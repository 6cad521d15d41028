"""Reads `transport_url`, in such a way that no error shows any part of its password."""

import re
from typing import Any
from urllib.parse import urlsplit

import oslo_messaging
from oslo_config import cfg

from scheduler.errors import InvalidConfig

_ADDRESS = r"([\w.-]*|\[[\w:.%]+\])(:[0-9]+)?"
# Every host has a user and a password, or every host only a user, or none has either.
_LOGINS = ("[^,:]*:[^,]*@", "[^,:]*@", "")
_HOSTS = re.compile("|".join(f"{login}{_ADDRESS}(,({login}{_ADDRESS})?)*" for login in _LOGINS))


def parse_url(conf: cfg.ConfigOpts, url: str) -> Any:
    try:
        if _is_plain(url):
            parsed = oslo_messaging.TransportURL.parse(conf, url)
            if all(host.port is None or 0 < host.port < 2**16 for host in parsed.hosts):
                return parsed
    except ValueError:
        pass  # its message quotes what it took for a host or a port
    raise InvalidConfig(
        "transport_url: must be like rabbit://USER:PASSWORD@HOST:5672/VIRTUAL_HOST, with a "
        "USER:PASSWORD@ for each of several hosts, and any / , ? # @ % [ ] in a name or a password "
        "percent-encoded"
    )


def address(host: Any) -> str:
    name = host.hostname or "localhost"
    return f"{f'[{name}]' if ':' in name else name}:{host.port or 5672}"


def _is_plain(url: object) -> bool:
    """A bare separator in a password would turn its pieces into hosts, which messages do name."""
    if not (isinstance(url, str) and url.lstrip().lower().startswith("rabbit://")) or "#" in url:
        return False
    parts = urlsplit(url)
    return "@" not in parts.path + parts.query and bool(_HOSTS.fullmatch(parts.netloc))
