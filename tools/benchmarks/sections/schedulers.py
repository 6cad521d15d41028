"""Durable placements beside those of kube-scheduler and Nomad."""

from collections import Counter
from dataclasses import dataclass, field

from tools.benchmarks.bench import Bench
from tools.benchmarks.remote import Remote
from tools.benchmarks.results import Figure, median
from tools.benchmarks.schedulers import programs
from tools.benchmarks.schedulers.ours import BATCH, Ours
from tools.benchmarks.schedulers.side import Side
from tools.benchmarks.schedulers.work import CALLERS

_OURS, _KUBE, _NOMAD = "Ours", "kube-scheduler", "Nomad"
_PEERS = {_KUBE: "schedulers.kube:Kube", _NOMAD: "schedulers.nomad:Nomad"}
_WARM_UP = 3 * CALLERS


@dataclass
class _Turns:
    """Those of one side, in one way of placing."""

    count: int = 0
    seconds: list[float] = field(default_factory=list)
    cpu: Counter[str] = field(default_factory=Counter)

    def take(self, side: Side | Remote, way: str, count: int) -> "_Turns":
        turn = side.take_turn(way, count)
        self.count += count
        self.seconds += turn["seconds"]
        self.cpu.update(turn["cpu"])
        return self

    @property
    def rate(self) -> Figure:
        return Figure(self.count / sum(self.seconds), "rate", self.count)

    @property
    def cost(self) -> str:
        each = ", ".join(f"{name} {Figure(cpu / self.count)}" for name, cpu in self.cpu.items())
        return f"{Figure(self.cpu.total() / self.count)}: {each}"


def schedulers(bench: Bench) -> None:
    """One worker on RabbitMQ and PostgreSQL, beside kube-scheduler and Nomad"""
    hosts = bench.scaled(5000, least=200)
    peers = {} if bench.options.ours_only else _start_peers(bench, hosts)
    sides = {_OURS: Ours(bench, hosts), **peers}
    for name, peer in peers.items():
        print(f"{name}: {peer.version()}", flush=True)
    for side in sides.values():
        side.take_turn("together", _WARM_UP)

    single, eight = ({name: _Turns() for name in sides} for _ in range(2))
    for _ in range(bench.scaled(4)):
        for name, side in sides.items():
            single[name].take(side, "one_by_one", 50)
            eight[name].take(side, "together", bench.scaled(500, least=_WARM_UP))
    bulk = {
        name: _Turns().take(peer, "in_bulk", bench.scaled(1000, least=50))
        for name, peer in peers.items()
    }
    batches = _Turns().take(sides[_OURS], "in_bulk", bench.scaled(15) * CALLERS * BATCH)
    for side in sides.values():
        side.audit()

    def beside_the_best(what: str, ours: Figure, rates: dict[str, Figure], times: float) -> None:
        if rates:
            bench.row(what, ours, max(rates.items(), key=lambda one: one[1].value), at_least=times)
        else:
            bench.row(what, ours)

    where = f"{hosts:,} hosts, RabbitMQ and PostgreSQL"
    rates = {name: eight[name].rate for name in peers}
    beside_the_best(f"Placements by eight callers, {where}", eight[_OURS].rate, rates, 2.5)
    what, ours = f"One placement, {where}", median(single[_OURS].seconds)
    for name in peers:
        bench.row(what, ours, (name, median(single[name].seconds)), at_most=1)
    if peers:
        rates[f"{_KUBE}, a stored backlog of {bulk[_KUBE].count:,}"] = bulk[_KUBE].rate
        rates[f"{_NOMAD}, one job of {bulk[_NOMAD].count:,}"] = bulk[_NOMAD].rate
    else:
        bench.row(what, ours)
    what = f"Placements by `select_many`, {BATCH} to a call, eight callers"
    beside_the_best(what, batches.rate, rates, 5)
    for name, rate in rates.items():
        bench.row(f"{name}: its placements", rate)
    for name, turns in {**eight, f"{_OURS}, by `select_many`": batches}.items():
        bench.row(f"{name}: CPU for a placement, eight callers", turns.cost)


def _start_peers(bench: Bench, hosts: int) -> dict[str, Remote]:
    paths, prefix = programs.find(bench.options.programs), programs.unshare()
    return {
        name: bench.helper(factory, hosts, paths, str(bench.new_folder()), prefix=prefix)
        for name, factory in _PEERS.items()
    }
