import re
import threading
from concurrent.futures import ThreadPoolExecutor

from scheduler import errors
from tests.support.shapes import free, governed, host, select


def twenty_at_once(client, aggregates):
    """The selections of the calls that won. All the others must have been refused."""
    together = threading.Barrier(20)

    def call(number):
        together.wait()
        try:
            return select(client, gpus=1, aggregate=aggregates[number % len(aggregates)])
        except errors.NoValidHost:
            return None

    with ThreadPoolExecutor(20) as pool:
        return list(filter(None, pool.map(call, range(20))))


def test_scenario_1_four_workers_never_give_a_gpu_out_twice(cloud_on, ledger):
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
            cards = [{"name": f"gpu{n}", "inventory": {"PGPU": 1}} for n in range(gpus)]
            cloud.broadcast(host("h", children=cards))
            won = twenty_at_once(client, aggregates)
            given = {path for selection in won for path in selection["allocations"]} - {"h"}
            assert len(won) == len(given) == len(client.list_claims()) == gpus
            assert free(client, "h") == 0
            for selection in won:
                client.release(selection["instance_uuid"])
    assert all(re.search("Instance .* goes to h", worker.log) for worker in workers)
    # Client would quietly retry a race that the ledger's lock had failed to settle.
    assert not any("Unavailable" in worker.log for worker in workers)
