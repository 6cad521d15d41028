"""Calls over RabbitMQ. Each of ours chooses a host and claims it durably."""

from tests.support import servers
from tools.benchmarks import shapes
from tools.benchmarks.bench import Bench
from tools.benchmarks.callers import Callers, Tally
from tools.benchmarks.deployment import TRICKLE, Deployment, declared_ledger
from tools.benchmarks.fleet import Fleet
from tools.benchmarks.results import median

#: Were every call to claim a GPU, a fast run would use them up.
GPU_SHARE = 0.25

_ROUND_S = 2


def calls(bench: Bench) -> None:
    """One client and eight over RabbitMQ, beside no-op oslo.messaging calls"""
    fleet = Fleet(shapes.flat, bench.scaled(10_000, least=1000))
    ours = Deployment(bench, declared_ledger(bench.new_ledger(), fleet))
    callers = Callers(bench, 8, "plain", gpu_share=GPU_SHARE)
    bench.helper("floors:NoOpServer", ours.url).start()
    ours.worker()

    def take_turns(clients: int, rounds: int) -> tuple[Tally, Tally]:
        claims, no_ops = Tally(), Tally()
        for _ in range(rounds):
            ours.serve(callers, claims, _ROUND_S, fleet.news(TRICKLE * _ROUND_S), only=clients)
            callers.begin("no_op", ours.url, _ROUND_S, only=clients)
            callers.finish(no_ops)
        return claims, no_ops

    take_turns(8, rounds=1)  # in which they connect
    what, floor = f"over RabbitMQ, {len(fleet.names):,} hosts, SQLite", "No-op oslo.messaging calls"
    claims, no_ops = take_turns(1, bench.scaled(5))
    bench.row(
        f"A claim {what}, one client",
        median(claims.seconds),
        (floor, median(no_ops.seconds)),
        at_most=1.8,
    )
    claims, no_ops = take_turns(8, bench.scaled(5))
    bench.row(f"Claims {what}, eight clients", claims.rate, (floor, no_ops.rate), at_least=0.65)
    ours.audit()


def workers(bench: Bench) -> None:
    """Four workers on one aggregate and PostgreSQL, beside one"""
    server = bench.enter_context(servers.PostgreSQL())
    sides = []
    # A bus has one ledger, so each side has a broker of its own.
    for count in (4, 1):
        fleet = Fleet(shapes.flat, bench.scaled(10_000, least=1000))
        side = Deployment(bench, declared_ledger(server.new_database(), fleet))
        side.workers(*["default"] * count)
        sides.append((side, fleet, Tally()))
    callers = Callers(bench, 8, "plain", gpu_share=GPU_SHARE)
    for side, _, _ in sides:
        side.serve(callers, Tally(), _ROUND_S)  # in which they connect
    for side, fleet, tally in sides * bench.scaled(6):
        side.serve(callers, tally, _ROUND_S, fleet.news(TRICKLE * _ROUND_S))
    for side, _, _ in sides:
        side.audit()
    four, one = (tally.rate for _, _, tally in sides)
    what = "Claims by four workers on one aggregate, PostgreSQL, eight clients; none fails"
    bench.row(what, four, ("One worker", one), at_least=1)
