"""The fleet and the request that both schedulers get. Plain Python, for both environments."""

import random
from typing import NamedTuple

RAM_MB, VCPUS, CPU_RATIO, DISK_GB = 262_144, 64, 4.0, 2000
FLAVOR = {"vcpus": 2, "memory_mb": 2048, "root_gb": 20}
EXTRA_SPECS = {
    "capabilities:gpus": "= 1",
    "capabilities:gpu_arch": "s== fermi",
    "capabilities:hypervisor_type": "s== LXC",
}


class Host(NamedTuple):
    name: str
    free_ram_mb: int
    vcpus_used: int
    gpus: int
    gpu_arch: str
    hypervisor: str


def make_fleet(count: int) -> list[Host]:
    """A repeatable fleet, of which about half satisfies `EXTRA_SPECS`."""
    chance = random.Random(1)
    return [
        Host(
            name=f"host{number}",
            free_ram_mb=chance.randrange(8192, RAM_MB),
            vcpus_used=chance.randrange(200),
            gpus=chance.randrange(5),
            gpu_arch="fermi" if chance.random() < 0.8 else "kepler",
            hypervisor="LXC" if chance.random() < 0.8 else "QEMU",
        )
        for number in range(count)
    ]
