"""Flat hosts, beside Nova and Placement. The sides take turns, since a machine's speed drifts."""

from tools.benchmarks import agreement, asks, shapes
from tools.benchmarks.bench import Bench
from tools.benchmarks.fleet import Fleet
from tools.benchmarks.local import NOVA_STACK, Local
from tools.benchmarks.remote import Remote
from tools.benchmarks.results import median

_BULK = 100


def _local(bench: Bench, *peers: Remote) -> Local:
    local = Local(bench, Fleet(shapes.flat, bench.scaled(10_000, least=1000)), NOVA_STACK)
    local.share(*peers)
    return local


def choose(bench: Bench) -> None:
    """Choosing a host with no claim, beside Nova's filters and weighers"""
    nova = bench.peer("nova_side:Nova")
    local = _local(bench, nova)
    ours, theirs, requests = bench.stopwatch("explain"), [], asks.plain()

    def scores(answer: shapes.Json) -> agreement.Scores:
        return {entry["host"]: entry["score"] for entry in answer["ranked"]}

    for _ in range(bench.scaled(15, least=2)):
        for _ in range(40):
            local.hear_reports()
            answer = ours(local.client.explain, request := next(requests), 3)
        local.share(nova)
        seconds, expected = nova.rank(request)
        theirs.append(seconds)
        agreement.as_good_as_any(answer["ranked"][0]["host"], expected)
        agreement.same_scores(scores(answer), {h: expected[h] for h in scores(answer)})
        agreement.same_scores(scores(local.client.explain(request)), expected)
    bench.row(
        f"Choose among {len(local.fleet.names):,} hosts, no claim",
        ours.median,
        ("Nova's filters and weighers", median(theirs)),
        times_faster=400,
    )


def claim(bench: Bench) -> None:
    """Choosing and claiming durably, beside Placement and Nova together"""
    nova = bench.peer("nova_side:Nova")
    placement = bench.peer("placement_side:Placement", bench.new_ledger(), False)
    local = _local(bench, nova, placement)
    ours, theirs, requests = bench.stopwatch("select_destinations"), [], asks.plain()
    for _ in range(bench.scaled(7, least=2)):
        for _ in range(bench.scaled(150, least=30)):
            (chosen,) = local.select(ours, request := next(requests))
        local.share(nova, placement, without=[chosen])
        query = _query(request["flavor"])

        listing, candidates, _ = placement.candidates(query)
        by_host = {host: candidate for candidate in candidates for host in candidate}
        ranking, ranked = nova.rank(request, list(by_host))
        theirs.append([listing, ranking, placement.claim(by_host[next(iter(ranked))])])

        agreement.among(chosen["allocations"], placement.candidates_on(chosen["host"], query)[1])
        agreement.as_good_as_any(chosen["host"], nova.rank(request)[1])
    local.audit()
    bench.row(
        f"Choose among {len(local.fleet.names):,} hosts and claim durably, SQLite",
        ours.median,
        ("Placement's candidates, Nova on those, Placement's claim", median([*map(sum, theirs)])),
        times_faster=1000,
    )
    steps = ("Placement's 1,000 candidates", "Nova on those", "Placement's claim")
    for step, seconds in zip(steps, zip(*theirs, strict=True), strict=True):
        bench.row(f"Of the peers' time: {step}", median(seconds))


def bulk(bench: Bench) -> None:
    """100 instances in one call, claimed, beside Nova's filters and weighers"""
    nova = bench.peer("nova_side:Nova")
    local = _local(bench, nova)
    ours, theirs = bench.stopwatch(f"select_destinations of {_BULK}"), []
    requests = (request | {"count": _BULK} for request in asks.plain())
    calls_between = bench.scaled(10, least=2)
    for _ in range(bench.scaled(2)):
        selections = local.select(ours, request := next(requests))
        local.share(nova, without=selections)
        nova.begin_bulk(request)
        theirs.append(0.0)
        for index, chosen in enumerate(selections):
            seconds, scores = nova.place_next(index, chosen["host"])
            theirs[-1] += seconds
            agreement.as_good_as_any(chosen["host"], scores)
            if index % (_BULK // calls_between) == 0:
                local.select(ours, next(requests))
    local.audit()
    bench.row(
        f"{_BULK} instances in one call on {len(local.fleet.names):,} hosts, claimed",
        ours.median,
        ("Nova's filters and weighers", median(theirs)),
        times_faster=200,
    )


def _query(flavor: shapes.Json) -> str:
    return "resources=VCPU:{vcpus},MEMORY_MB:{memory_mb},DISK_GB:{root_gb},PGPU:1".format(**flavor)
