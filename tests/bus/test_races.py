import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from scheduler import errors
from tests.support.shapes import free, governed, host, select
from tests.support.trees import cards, pool


def at_once(client, requests):
    """The selections of the calls that won. All the others must have been refused."""
    together = threading.Barrier(len(requests))

    def call(details):
        together.wait()
        try:
            return select(client, **details)
        except errors.NoValidHost:
            return None

    with ThreadPoolExecutor(len(requests)) as threads:
        return list(filter(None, threads.map(call, requests)))


def test_four_workers_never_give_a_gpu_out_twice(cloud_on, ledger):
    cloud = cloud_on(ledger)
    cloud.seed({"aggregates": {"a": governed("h"), "b": governed()}})
    workers = [
        cloud.spawn("worker", "--aggregate=a", *also) for also in [[], ["--aggregate=b"]] * 2
    ]
    for worker in workers:
        worker.wait_for("Serving")
    client = cloud.client

    for aggregates in (["a"], ["a", "b"]):
        client.apply({"aggregates": {name: governed("h") for name in aggregates}})
        for gpus in (1, 20):
            cloud.broadcast(host("h", children=cards(gpus)))
            won = at_once(client, [{"gpus": 1, "aggregate": a} for a in aggregates * 20][:20])
            given = {path for selection in won for path in selection["allocations"]} - {"h"}
            assert len(won) == len(given) == len(client.list_claims()) == gpus
            assert free(client, "h") == 0
            for selection in won:
                client.release(selection["instance_uuid"])
    assert all(re.search("Instance .* goes to h", worker.log) for worker in workers)
    # Client would quietly retry a race that the ledger's lock had failed to settle.
    assert not any("Unavailable" in worker.log for worker in workers)


def test_groups_shares_and_pools_on_four_workers(cloud):
    cloud.seed({"hosts": [host(f"h{n}", topology={"rack": f"r{n % 2}"}) for n in range(3)]})
    workers, client = cloud.workers(*[None] * 4), cloud.client

    for number in range(5):
        for policy, level, calls, placed, hosts in (
            ("anti-affinity", "host", 4, 3, 3),
            ("anti-affinity", "rack", 4, 2, 2),
            ("affinity", "host", 2, 2, 1),
        ):
            group = {"name": f"{policy} {level} {number}", "policy": policy, "level": level}
            won = at_once(client, [{"group": group}] * calls)
            assert (len(won), len({one["host"] for one in won})) == (placed, hosts)

    cloud.broadcast(host("g", children=cards(8, step_size=0.001)))
    won = at_once(client, [{"gpus": 0.5}] * 17)
    shares = Counter(path for one in won for path in one["allocations"] if path != "g")
    assert list(shares.values()) == [2] * 8
    cloud.broadcast(host("two", children=cards(2, step_size=0.001)))
    assert len(at_once(client, [{"gpus": 0.6}] * 2)) == 2
    assert free(client, "two") == 0.8
    assert at_once(client, [{"gpus": 0.6}]) == []

    cloud.broadcast(pool("net", "default", IPV4_ADDRESS=3))
    assert len(at_once(client, [{"specs": {"resources:IPV4_ADDRESS": 1}}] * 12)) == 3
    assert all(" goes to " in worker.log for worker in workers)
    assert not any("Unavailable" in worker.log for worker in workers)
