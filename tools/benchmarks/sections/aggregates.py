"""How calls grow with the number of aggregates."""

from scheduler import Client, errors
from tools.benchmarks.bench import Bench, CheckFailed, check
from tools.benchmarks.local import PATIENT
from tools.benchmarks.results import Figure
from tools.benchmarks.shapes import Json

_HOSTS_IN_EACH, _VCPUS = 5, 8
_EDIT, _STATUS, _LEASE = "`update_aggregate`", "`status`", "A lease that every aggregate refuses"


def aggregates(bench: Bench) -> None:
    """An edit, `status` and a refused lease among 1,000 aggregates, beside 100"""
    count = bench.scaled(100, least=2)
    many, few = _Cloud(bench, 10 * count), _Cloud(bench, count)
    for turn in range(bench.scaled(7, least=2)):
        for cloud in (many, few):
            cloud.take_turn(turn)
    for cloud in (many, few):
        cloud.audit()
    for what, watch in many.watches.items():
        bench.row(
            f"{what}, {10 * count:,} aggregates of {_HOSTS_IN_EACH} hosts",
            watch.median,
            (f"{count:,} aggregates", few.watches[what].median),
            at_most=10,
        )
    longest, beside = (Figure(cloud.refusal_length, "count") for cloud in (many, few))
    bench.row("The characters of that refusal", longest, (f"{count:,} aggregates", beside))


class _Cloud:
    def __init__(self, bench: Bench, count: int) -> None:
        self.watches = {w: bench.stopwatch(f"{w}, {count}") for w in (_EDIT, _STATUS, _LEASE)}
        self.refusal_length = 0
        self._names = [f"a{n:04}" for n in range(count)]
        self._client = bench.enter_context(Client(connection=bench.new_ledger(), **PATIENT))
        hosts = [
            {"name": f"{name}-{n}", "inventory": {"VCPU": _VCPUS, "MEMORY_MB": 65_536}}
            for name in self._names
            for n in range(_HOSTS_IN_EACH)
        ]
        policy = {name: {"hosts": [f"{name}-*"], "stack": "default"} for name in self._names}
        self._client.apply({"aggregates": policy, "hosts": hosts})

    def take_turn(self, turn: int) -> None:
        """The edit comes first, so that any work that it puts off is in one of the figures."""
        client, name = self._client, self._names[turn % len(self._names)]
        metadata = {"turn": str(turn)}
        self.watches[_EDIT](client.update_aggregate, name, {"metadata": metadata})
        status = self.watches[_STATUS](client.status)
        check(len(status["aggregates"]) >= len(self._names), "`status` lacks some aggregates")
        try:
            self.watches[_LEASE](client.create_lease, _too_large(turn), "+1h", "1h")
        except errors.NoValidHost as refusal:
            self.refusal_length = len(str(refusal))
        else:
            raise CheckFailed("a lease that no aggregate can hold should have been refused")
        check(client.get_aggregate(name)["metadata"] == metadata, "an edit was lost")

    def audit(self) -> None:
        """The route did have them all: given a host more, the last of them takes that lease."""
        last = self._names[-1]
        inventory = {"VCPU": _VCPUS, "MEMORY_MB": 65_536}
        self._client.apply({"hosts": [{"name": f"{last}-more", "inventory": inventory}]})
        lease = self._client.create_lease(_too_large(0), "+1h", "1h")
        check(lease["aggregate"] == last, f"{lease['aggregate']} took the lease, and not {last}")


def _too_large(turn: int) -> Json:
    """By one host, for any aggregate."""
    return {"flavor": {"vcpus": _VCPUS, "memory_mb": 512 + turn}, "count": _HOSTS_IN_EACH + 1}
