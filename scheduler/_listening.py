"""The address that an HTTP server listens on."""

import ipaddress
import re
import socket
from typing import NamedTuple, Self

from scheduler.errors import InvalidConfig


class Address(NamedTuple):
    family: socket.AddressFamily
    #: A number, so that what is judged is what is bound.
    host: str
    port: int

    @classmethod
    def of(cls, text: str) -> Self:
        found = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", text)
        if not found or int(found[3]) > 65_535:
            raise InvalidConfig(f"{text!r} is not an address like 127.0.0.1:8780 or [::1]:8780")
        try:
            choices = socket.getaddrinfo(found[1] or found[2], None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as problem:
            raise InvalidConfig(f"cannot listen on {text}: {problem}") from None
        family, *_, (host, *_) = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        return cls(family, str(host), int(found[3]))

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def failure(self, problem: OSError) -> InvalidConfig:
        cause = (problem.strerror or str(problem)).partition(" (while")[0]
        return InvalidConfig(f"cannot listen on {self}: {cause}")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    """No name is looked up, since whoever owns one can point it anywhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
