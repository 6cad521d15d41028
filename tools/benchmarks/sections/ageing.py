"""A young ledger beside one that has long been pruning its change log and its decisions."""

import itertools

from tools.benchmarks import asks, shapes, storage
from tools.benchmarks.bench import Bench, check
from tools.benchmarks.fleet import Fleet
from tools.benchmarks.local import NOVA_STACK, Local
from tools.benchmarks.results import Figure

#: Each is two revisions, so half of them fill the change log.
_CLAIMS = 12_000
#: In place of the default, which would take ten times as long to pass.
_MAX_DECISIONS = 5000
#: More than the runs' noise, and far less than any growth with age would come to.
_TOLERANCE = 1.2


def ageing(bench: Bench) -> None:
    """A claim on an old ledger, beside one on a young ledger; and the bytes of a claim"""
    hosts, half = bench.scaled(1000, least=100), bench.scaled(_CLAIMS / 2, least=10)
    # The limit is for each project.
    requests = (request | {"project_id": "ageing"} for request in asks.plain())
    kept = bench.scaled(_MAX_DECISIONS)
    young, old = (
        Local(bench, Fleet(shapes.flat, hosts), NOVA_STACK, max_decisions=kept) for _ in range(2)
    )
    bench.row("A young ledger", _contents(young))
    rows = []
    for so_far in (half, 2 * half):
        for _ in range(half):
            (one,) = old.client.select_destinations(next(requests))["selections"]
            old.client.release(one["instance_uuid"])
        bench.row(f"A ledger after {so_far:,} claims came and went", _contents(old))
        rows.append(sum(storage.row_counts(old.ledger).values()))
    if bench.options.scale == 1:
        check(rows[1] < 1.1 * rows[0], f"the ledger grew from {rows[0]:,} to {rows[1]:,} rows")

    watches = {young: bench.stopwatch("a young ledger"), old: bench.stopwatch("an old ledger")}
    claims = bench.scaled(1000, least=10)
    for local, watch in list(watches.items()) * claims:
        local.select(watch, next(requests))
    for local in watches:
        local.audit()
    # Means, because only one call in ten prunes.
    bench.row(
        f"Mean of choose and claim after {2 * half:,} claims came and went, {hosts:,} hosts",
        watches[old].mean,
        ("A young ledger", watches[young].mean),
        at_most=_TOLERANCE,
    )
    _show_bytes(bench, Local(bench, Fleet(shapes.flat, hosts), NOVA_STACK), claims)


def _contents(local: Local) -> str:
    rows = ", ".join(f"{n:,} {table}" for table, n in storage.row_counts(local.ledger).items())
    return f"{Figure(storage.file_size(local.ledger), 'bytes')}; rows: {rows}"


def _show_bytes(bench: Bench, local: Local, claims: int) -> None:
    sizes = {
        "Ledger bytes for a claim, with its log entry and its decision": storage.file_size,
        "Ledger bytes for a claim, once those are pruned": storage.claims_size,
    }
    before = {what: size(local.ledger) for what, size in sizes.items()}
    for request in itertools.islice(asks.plain(), claims):
        local.client.select_destinations(request)
    for what, size in sizes.items():
        bench.row(what, Figure((size(local.ledger) - before[what]) / claims, "bytes", claims))
