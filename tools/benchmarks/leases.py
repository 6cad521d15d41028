"""Times placing on 1,000 hosts, with and without a calendar of future leases."""

import random
import time
from collections.abc import Callable
from typing import Any

from scheduler import Client, errors

HOSTS, RUNS = 1000, 300
#: Placing among the leases may take at most this many times as long.
TARGET = 3
WITHOUT, AMONG = "select_destinations, no leases", "select_destinations, among the leases"

_CREATING = "create_lease, the last of them"
_DAY = 86_400
_FLEET = [
    {"name": f"host{number}", "inventory": {"VCPU": 64, "MEMORY_MB": 524_288, "PGPU": 8}}
    for number in range(HOSTS)
]


def _gpus(count: int, instances: int = 1) -> dict[str, Any]:
    flavor = {"vcpus": 4 * count, "memory_mb": 32_768 * count, "extra_specs": {"gpus": count}}
    return {"flavor": flavor, "count": instances}


def time_leases(folder: str, leases: int) -> dict[str, list[float]]:
    """The two ledgers take turns, so that the machine's moods touch both alike."""
    chance, times = random.Random(1), dict[str, list[float]]()

    def timed(name: str, action: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        answer = action(*arguments)
        times.setdefault(name, []).append(time.perf_counter() - began)
        return answer

    def window() -> tuple[str, int]:
        return f"+{chance.randrange(_DAY, 31 * _DAY)}", chance.randrange(3600, 8 * 3600)

    def refused() -> None:
        try:
            booked.create_lease(_gpus(8, HOSTS), "+1d", "30d")
        except errors.NoValidHost as refusal:
            if refusal.earliest_start:
                return
        raise SystemExit("A lease of the whole fleet should be refused, with a later start.")

    with (
        Client(connection=f"sqlite:///{folder}/plain.db") as plain,
        Client(connection=f"sqlite:///{folder}/booked.db") as booked,
    ):
        for client in (plain, booked):
            client.apply({"hosts": _FLEET})
        for _ in range(leases):
            timed(_CREATING, booked.create_lease, _gpus(chance.choice([1, 2, 4])), *window())
        del times[_CREATING][:-RUNS]
        if len(booked.list_leases(state="reserved")) != leases:
            raise SystemExit("The ledger does not hold every lease that was accepted.")
        for name, client in [(WITHOUT, plain), (AMONG, booked)] * RUNS:
            (one,) = timed(name, client.select_destinations, _gpus(1))["selections"]
            client.release(one["instance_uuid"])
        for _ in range(5):
            timed("The whole fleet refused, with the earliest start", refused)
    return times
