"""A fleet of two-socket GPU servers, no two alike, and the requests that are timed on it."""

import random
from typing import Any

HOSTS, RACK_SIZE, RUNS = 1000, 20, 30


def _one_gpu_groups(count: int) -> dict[str, Any]:
    return {"query": "&".join(f"resources{n}=PGPU:1" for n in range(count))}


_PAIR = "resources_c{0}=VCPU:2,MEMORY_MB:2048&resources_g{0}=PGPU:1&same_subtree=c{0},g{0}"
_EIGHT = {"vcpus": 16, "memory_mb": 16384, "extra_specs": {"gpus": 8, "hw:numa_nodes": 2}}
_FIVE = {"vcpus": 2, "extra_specs": {"gpus": 5, "hw:numa_nodes": 1}}

#: Each with whether it is to be placed.
REQUESTS: dict[str, tuple[dict[str, Any], bool]] = {
    "Six one-GPU groups": (_one_gpu_groups(6), True),
    "Eight one-GPU groups": (_one_gpu_groups(8), True),
    "Nine one-GPU groups, refused": (_one_gpu_groups(9), False),
    "Two CPU and GPU pairs": ({"query": f"{_PAIR.format(1)}&{_PAIR.format(2)}"}, True),
    "Eight whole servers in one rack": (
        {"flavor": _EIGHT, "count": 8, "group": {"name": "job", "policy": "same-rack"}},
        True,
    ),
    "Five GPUs on one socket, refused by every tree": ({"flavor": _FIVE}, False),
}


def make_fleet() -> list[dict[str, Any]]:
    chance = random.Random(1)

    def socket(number: int) -> dict[str, Any]:
        return {
            "name": f"numa{number}",
            "inventory": {"VCPU": 32, "MEMORY_MB": 262_144},
            "used": {"VCPU": chance.randrange(8), "MEMORY_MB": chance.randrange(65_536)},
            "children": [{"name": f"gpu{n}", "inventory": {"PGPU": 1}} for n in range(4)],
        }

    return [
        {
            "name": f"host{number}",
            "topology": {"rack": f"rack{number // RACK_SIZE}"},
            "children": [socket(0), socket(1)],
        }
        for number in range(HOSTS)
    ]
