"""Keeps Nova's processes on loopback. Importing nova connects outwards, to guess `my_ip`."""

import os
import sys

_LOCAL = ("127.0.0.1", "::1", "localhost", os.uname().nodename)


def _refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0] or None
    else:
        return
    if host is not None and host not in _LOCAL:
        raise OSError(f"only loopback is allowed here, not {host!r}")


sys.addaudithook(_refuse_other_hosts)
