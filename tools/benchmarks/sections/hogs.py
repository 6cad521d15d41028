"""What one heavy call costs the other callers of its worker."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from scheduler import Client, errors
from tests.support import servers
from tools.benchmarks.bench import Bench, CheckFailed, Stopwatch, check
from tools.benchmarks.deployment import Deployment, declared_ledger
from tools.benchmarks.fleet import Fleet
from tools.benchmarks.results import Figure
from tools.benchmarks.shapes import Json

#: A call that waits is to be timed, and not given up.
_TIMEOUT_S = 600
_PAUSE_S = 0.01
#: A host has room for its part of two large requests, and not of three.
_INVENTORY, _INSTANCES_ON_A_HOST, _VCPUS = {"VCPU": 100, "MEMORY_MB": 262_144}, 10, 4
_HARD_CLASS = "CUSTOM_SLICE"
#: Those of the hard query's groups.
_AMOUNTS = range(20, 80, 2)


class Bystander:
    """A process that makes small calls from `start` until `stop`."""

    def __init__(self, url: str) -> None:
        self._client, self._sizes = Client(url, timeout=_TIMEOUT_S), itertools.cycle(range(1, 65))
        self._thread, self._is_over = ThreadPoolExecutor(1), threading.Event()
        self._claim_ids: list[str] = []

    def start(self) -> None:
        self._select()  # in which it connects
        self._is_over.clear()
        self._seconds = self._thread.submit(self._keep_calling)

    def stop(self) -> list[float]:
        """The time of each call."""
        self._is_over.set()
        return self._seconds.result()

    def claim_ids(self) -> list[str]:
        return self._claim_ids

    def _keep_calling(self) -> list[float]:
        watch = Stopwatch(None)
        while not (watch.seconds and self._is_over.wait(_PAUSE_S)):
            watch(self._select)
            watch(self._client.status)
        return watch.seconds

    def _select(self) -> None:
        answer = self._client.select_destinations({"flavor": {"memory_mb": next(self._sizes)}})
        self._claim_ids.append(answer["selections"][0]["claim_id"])


def hogs(bench: Bench) -> None:
    """How long small calls wait while one worker has a heavy call"""
    fleet = Fleet(lambda *_: {"inventory": _INVENTORY}, bench.scaled(1000, least=20))
    database = bench.enter_context(servers.PostgreSQL())
    ours = Deployment(bench, declared_ledger(database.new_database(), fleet))
    hard_hosts = bench.scaled(10, least=2)
    ours.seed(_hard_fleet(hard_hosts))
    bystander = bench.helper("sections.hogs:Bystander", ours.url)
    ours.worker()
    client, count = ours.connect(timeout=_TIMEOUT_S), _INSTANCES_ON_A_HOST * len(fleet.names)

    def among_small_calls(what: str, call: Callable[..., Any], *arguments: Any) -> Any:
        bystander.start()
        answer = (watch := Stopwatch(None))(call, *arguments)
        time.sleep(bench.scaled(2))  # for what the worker does once it has answered
        waits = bystander.stop()
        longest = Figure(max(waits), runs=len(waits))
        what = f"The longest small call during {what}, {len(fleet.names):,} hosts"
        bench.row(what, longest, ("The heavy call", watch.median), under=1)
        return answer

    def spread(group: str) -> Json:
        rule = {"name": group, "policy": "soft-anti-affinity"}
        return {"flavor": {"vcpus": _VCPUS}, "count": count, "group": rule, "project_id": "hog"}

    what = f"{count:,} instances with soft anti-affinity"
    placed = among_small_calls(what, client.select_destinations, spread("placed"))
    lease = among_small_calls("a lease of those", client.create_lease, spread("held"), "now", "2h")
    for answer in (placed, lease):
        per_host = Counter(one["host"] for one in answer["selections"])
        check(per_host == dict.fromkeys(fleet.names, _INSTANCES_ON_A_HOST), "they are not spread")
    what = f"a query of {len(_AMOUNTS)} groups that is too hard"
    among_small_calls(what, _give_up, client, "one", 0)

    _walk_the_route(bench, client, hard_hosts)
    _end_leases(bench, client, spread("queued"))
    client.end_lease(lease["id"])
    ours.audit([*bystander.claim_ids(), *(one["claim_id"] for one in placed["selections"])])


def _end_leases(bench: Bench, client: Client, large: Json) -> None:
    """A lease holds the room that `large` needs."""
    runs, small = bench.scaled(5, least=2), {"flavor": {"vcpus": 1}, "project_id": "other"}
    ids = [client.create_lease(small, "now", "1h")["id"] for _ in range(2 * runs)]

    def end_some() -> Stopwatch:
        watch = Stopwatch(None)
        for _ in range(runs):
            check(watch(client.end_lease, ids.pop())["state"] == "ended", "a lease did not end")
        return watch

    before = end_some()
    queued = client.create_lease(large, "best-effort", "1h")["id"]
    after = end_some()
    check(client.get_lease(queued)["state"] == "queued", "the large lease is not in the queue")
    client.cancel_lease(queued)
    what = f"Another project's `end_lease`, while a lease of {large['count']:,} is queued"
    bench.row(what, after.median, ("Before it was queued", before.median), at_most=2)
    bench.row("The longest of those", Figure(max(after.seconds), runs=runs))


def _walk_the_route(bench: Bench, client: Client, hosts: int) -> None:
    many, one = Stopwatch(None), Stopwatch(None)
    for turn in range(bench.scaled(2)):
        many(_give_up, client, "many", 2 * turn + 1)
        one(_give_up, client, "one", 2 * turn + 2)
    # Each route does reach the last of the hosts.
    last = hosts - 1
    for project, aggregate in (("many", f"part{last}"), ("one", "whole")):
        request = {"query": f"resources=CUSTOM_HOST{last}:1", "project_id": project}
        (selection,) = client.select_destinations(request)["selections"]
        check(selection["aggregate"] == aggregate, f"the route does not lead to {aggregate}")
        client.release(selection["instance_uuid"])
    what = f"That query on a route of {hosts} aggregates"
    bench.row(what, many.median, ("One aggregate of the same hosts", one.median), at_most=2)


def _hard_fleet(count: int) -> Json:
    """The project `one` reaches these hosts through one aggregate, and `many` through one each.

    Each has enough in total for the hard query. But its amounts are even and every provider has an
    odd one, so their last units are out of reach, which only a search finds out.
    """
    hosts, policy = [], {"whole": {"hosts": ["hard*"], "accepts": {"projects": ["one"]}}}
    for n in range(count):
        totals = [137 - 2 * n, 141, 143, 145, 147, 149, 151, 153, 155, 157 + 2 * n]
        children = [{"name": f"p{t}", "inventory": {_HARD_CLASS: t}} for t in totals]
        hosts.append(
            {"name": f"hard{n}", "inventory": {f"CUSTOM_HOST{n}": 1}, "children": children}
        )
        policy[f"part{n}"] = {"hosts": [f"hard{n}"], "accepts": {"projects": ["many"]}}
    return {"hosts": hosts, "aggregates": policy}


def _give_up(client: Client, project: str, variant: int) -> None:
    """Send the hard query. Its variants have the same total, and no answer serves for two."""
    first, *middle, last = _AMOUNTS
    amounts = [first - 2 * variant, *middle, last + 2 * variant]
    query = "&".join(f"resources{amount}={_HARD_CLASS}:{amount}" for amount in amounts)
    try:
        client.select_destinations({"query": query, "project_id": project})
    except (errors.InvalidRequest, errors.NoValidHost) as failure:
        check("not known whether" in str(failure), f"the search did not give up: {failure}")
    else:
        raise CheckFailed("the hard query should not have fitted")
