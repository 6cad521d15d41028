"""Times a durable select_destinations beside Nova's filters and weighers, on one fleet."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import leases
import trees
import workload

from scheduler import Client, errors

TARGET = 100
NOVA_RUNS = 15
REQUEST = {"flavor": workload.FLAVOR | {"extra_specs": workload.EXTRA_SPECS}}
STACK = {
    "filters": [
        "ComputeCapabilitiesFilter",
        "ImagePropertiesFilter",
        "SameHostFilter",
        "DifferentHostFilter",
    ],
    "weighers": {"RAMWeigher": 1.0, "CPUWeigher": 1.0},
}


def report(host: workload.Host) -> dict[str, Any]:
    return {
        "name": host.name,
        "inventory": {
            "VCPU": {"total": workload.VCPUS, "allocation_ratio": workload.CPU_RATIO},
            "MEMORY_MB": workload.RAM_MB,
            "DISK_GB": workload.DISK_GB,
        },
        "used": {"VCPU": host.vcpus_used, "MEMORY_MB": workload.RAM_MB - host.free_ram_mb},
        "capabilities": {
            "gpus": host.gpus,
            "gpu_arch": host.gpu_arch,
            "hypervisor_type": host.hypervisor,
        },
    }


def timed(action: Callable[[], object], runs: int) -> list[float]:
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return seconds


def time_nova(python: str, hosts: int) -> dict[str, Any]:
    script = Path(__file__).with_name("time_nova.py")
    done = subprocess.run(
        [python, script, str(hosts), str(NOVA_RUNS)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return dict(json.loads(done.stdout))


def time_disk(folder: str) -> list[float]:
    with Path(folder, "sync").open("wb", buffering=0) as file:
        return timed(lambda: (file.write(bytes(4096)), os.fsync(file.fileno())), 200)


def time_trees(folder: str) -> dict[str, list[float]]:
    """Each request's claims are released, outside its time, so that every run sees one fleet."""
    times: dict[str, list[float]] = {name: [] for name in trees.REQUESTS}
    with Client(connection=f"sqlite:///{folder}/trees.db") as client:
        client.apply({"hosts": trees.make_fleet()})
        for name, (request, fits) in list(trees.REQUESTS.items()) * trees.RUNS:
            began = time.perf_counter()
            try:
                selections = client.select_destinations(request)["selections"]
            except errors.NoValidHost:
                selections = []
            times[name].append(time.perf_counter() - began)
            if bool(selections) != fits:
                sys.exit(f"{name}: was {'refused' if fits else 'placed'}, and should not be.")
            for selection in selections:
                client.release(selection["instance_uuid"])
    return times


def check_agreement(client: Client, theirs: dict[str, float]) -> None:
    ours = {entry["host"]: entry["score"] for entry in client.explain(REQUEST)["ranked"]}
    if ours.keys() != theirs.keys() or not all(math.isclose(ours[h], theirs[h]) for h in ours):
        sys.exit("The two schedulers disagree on the hosts or their scores.")
    print(f"Both pass the same {len(ours):,} hosts, with the same scores.\n")


def show(what: str, seconds: list[float]) -> None:
    median, slowest = statistics.median(seconds) * 1000, max(seconds) * 1000
    print(f"{what:52}{median:10.2f}{slowest:10.2f}{len(seconds):7}")


def main() -> None:
    parser = argparse.ArgumentParser("tools/bench", description=__doc__)
    parser.add_argument("--nova-python", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--leases", type=int, default=10_000, help="they take minutes to make")
    parser.add_argument("--folder", default=".", help="for the ledger; not a tmpfs")
    args = parser.parse_args()
    calls = max(1, args.hosts // 10)

    nova = time_nova(args.nova_python, args.hosts)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        ledger = f"sqlite:///{folder}/ledger.db"
        with Client(connection=ledger) as client:
            hosts = [report(host) for host in workload.make_fleet(args.hosts)]
            client.apply({"stacks": {"default": STACK}, "hosts": hosts})
            check_agreement(client, nova["scores"])
            ours = timed(lambda: client.select_destinations(REQUEST), calls)
        with Client(connection=ledger) as reopened:
            restart = timed(lambda: reopened.explain(REQUEST, limit=1), 1)
            if len(reopened.list_claims()) != calls:
                sys.exit("The ledger does not hold every claim that was answered.")
        disk, on_trees = time_disk(folder), time_trees(folder)
        in_time = leases.time_leases(folder, max(1, args.leases))

    print(f"{f'{args.hosts:,} hosts':52}{'median ms':>10}{'worst ms':>10}{'runs':>7}")
    show(f"Nova {nova['version']}: filters and weighers alone", nova["seconds"])
    show("select_destinations, claimed durably on SQLite", ours)
    show("The first answer after a restart", restart)
    show("This disk: append 4 KB and fsync", disk)
    print(f"\n{trees.HOSTS:,} hosts of two sockets and eight GPUs")
    for name, seconds in on_trees.items():
        show(name, seconds)
    print(f"\n{leases.HOSTS:,} hosts of eight GPUs, and {args.leases:,} future leases")
    for name, seconds in in_time.items():
        show(name, seconds)
    cost = statistics.median(in_time[leases.AMONG]) / statistics.median(in_time[leases.WITHOUT])
    print(f"\nAmong leases it takes {cost:.2f} times as long. The limit is {leases.TARGET}.")
    ratio = statistics.median(nova["seconds"]) / statistics.median(ours)
    print(f"It is {ratio:.0f} times faster than Nova. The target at 10,000 hosts is {TARGET}.")
    sys.exit((args.hosts >= 10_000 and ratio < TARGET) or cost > leases.TARGET)


if __name__ == "__main__":
    main()
