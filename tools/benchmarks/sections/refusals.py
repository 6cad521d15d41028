"""What it costs to say no, beside a yes on the same fleet."""

from collections.abc import Iterator

from tools.benchmarks import asks, shapes
from tools.benchmarks.bench import Bench
from tools.benchmarks.fleet import Fleet
from tools.benchmarks.local import NOVA_STACK, Local
from tools.benchmarks.shapes import Json


def refusals(bench: Bench) -> None:
    """Refusals beside successes, also where the totals fit and no tree does"""
    small, large = bench.scaled(1000, least=20), bench.scaled(10_000, least=40)
    _compare(
        bench,
        "more memory than any host has",
        Fleet(shapes.flat, large),
        asks.plain(least_memory_mb=270_000),
        asks.plain(),
    )
    for hosts in (small, large):
        _compare(
            bench,
            "five GPUs on one socket of four",
            Fleet(shapes.two_sockets, hosts),
            asks.on_one_socket(5),
            asks.on_one_socket(4),
        )
        _compare(
            bench,
            "the GPU on one socket, and the CPUs or the memory on the other",
            Fleet(shapes.lopsided, hosts),
            asks.on_one_socket(1, vcpus=8, memory_mb=65_536),
            asks.on_one_socket(1),
        )


def _compare(
    bench: Bench, why: str, fleet: Fleet, too_much: Iterator[Json], enough: Iterator[Json]
) -> None:
    local = Local(bench, fleet, NOVA_STACK)
    what = f"A refusal on {len(fleet.names):,} hosts: {why}"
    refusal, success = bench.stopwatch(what), bench.stopwatch(f"The success beside: {why}")
    for _ in range(bench.scaled(40, least=3)):
        local.be_refused(refusal, next(too_much))
        local.select(success, next(enough))
    local.audit()
    bench.row(what, refusal.median, ("A success", success.median), at_most=3)
