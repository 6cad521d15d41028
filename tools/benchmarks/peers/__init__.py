"""Nova and Placement, driven in their own environment. They import nothing of the product."""

import sys
import warnings


def _refuse_the_network(event: str, _: object) -> None:
    """Importing nova connects a socket to an outside address, to guess `my_ip`."""
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("the peers use no network")


sys.addaudithook(_refuse_the_network)
warnings.simplefilter("ignore")  # their libraries deprecate much
