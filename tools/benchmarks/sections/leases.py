"""Placing on hosts of eight GPUs, with and without a calendar of future leases."""

from random import Random

from scheduler import Client, errors
from tools.benchmarks.bench import Bench, CheckFailed, check
from tools.benchmarks.results import median
from tools.benchmarks.shapes import Json

_DAY = 86_400
_INVENTORY = {"VCPU": 64, "MEMORY_MB": 524_288, "PGPU": 8}


def leases(bench: Bench) -> None:
    """Placing among 10,000 future leases, which take minutes to make"""
    hosts, count = bench.scaled(1000, least=20), bench.scaled(10_000)
    runs, chance = bench.scaled(300, least=3), Random(1)
    plain, booked = (bench.enter_context(Client(connection=bench.new_ledger())) for _ in range(2))
    for client in (plain, booked):
        client.apply({"hosts": [{"name": f"h{n}", "inventory": _INVENTORY} for n in range(hosts)]})

    def gpus(amount: int, instances: int = 1) -> Json:
        flavor = {"vcpus": 4 * amount, "memory_mb": chance.randint(16_384, 32_768) * amount}
        return {"flavor": flavor | {"extra_specs": {"gpus": amount}}, "count": instances}

    creating = bench.stopwatch("create_lease")
    for _ in range(count):
        start, duration = chance.randrange(_DAY, 31 * _DAY), chance.randrange(3600, 8 * 3600)
        creating(booked.create_lease, gpus(chance.choice([1, 2, 4])), f"+{start}", duration)
    check(len(booked.list_leases(state="reserved")) == count, "the ledger lacks some leases")

    without, among = bench.stopwatch("with no leases"), bench.stopwatch("among the leases")
    for watch, client in [(without, plain), (among, booked)] * runs:
        (one,) = watch(client.select_destinations, gpus(1))["selections"]
        client.release(one["instance_uuid"])

    refusing = bench.stopwatch("a lease of the whole fleet")
    for _ in range(bench.scaled(5)):
        try:
            refusing(booked.create_lease, gpus(8, hosts), "+1d", "30d")
        except errors.NoValidHost as refusal:
            check(refusal.earliest_start, "the refusal of the whole fleet names no later start")
        else:
            raise CheckFailed("a lease of the whole fleet should have been refused")

    bench.row(
        f"Choose and claim among {count:,} future leases, {hosts:,} hosts",
        among.median,
        ("With no leases", without.median),
        at_most=3,
    )
    bench.row(f"`create_lease`, the last of those {count:,}", median(creating.seconds[-runs:]))
    bench.row("A lease of the whole fleet, refused with its earliest start", refusing.median)
