"""What every gateway needs to copy another system's hosts and aggregates."""

import re
from collections.abc import Callable

from scheduler.client import Client, Json
from scheduler.errors import InvalidRequest
from scheduler.model.policy import DEFAULT, fits_a_topic

#: Calls wait while a worker takes in a batch of hosts.
BATCH = 50

# A query could not name it.
_UNFIT_NAME = re.compile(r",|^\s|\s$|^!|^in:|^$")


def aggregate_name(theirs: str, fallback: str) -> str:
    if theirs == DEFAULT or _UNFIT_NAME.search(theirs) or not theirs.isprintable():
        return fallback
    try:
        return fits_a_topic(theirs)
    except ValueError:
        return fallback


def stack_name(theirs: str | None) -> str | None:
    name = (theirs or "").strip()
    return name if name.isprintable() and name else None


def submit(
    client: Client, hosts: list[Json], as_of: int, complain: Callable[[str], None]
) -> list[str]:
    """Mirror these, and name the stale ones. One bad host does not keep the others out."""
    try:
        return list(client.mirror_hosts(hosts, as_of)["stale"])
    except InvalidRequest as problem:
        if len(hosts) > 1:
            return [name for host in hosts for name in submit(client, [host], as_of, complain)]
        complain(f"Host {hosts[0]['report']['name']} cannot be mirrored: {problem}")
        return []
