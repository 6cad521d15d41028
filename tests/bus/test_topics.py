"""A worker's topics share one connection and its threads, and must not get in each other's way."""

import contextlib

import amqp
import oslo_messaging
import psutil
import pytest
from oslo_config import cfg

from tests.support.plugins import MODULE, Gate
from tests.support.shapes import ask, governed, host, hosts_of, select
from tests.support.waiting import wait_until

GUEST = ("guest", "guest")  # plain oslo.messaging cannot log in with the usual, awkward password


def plain_caller(cloud):
    """It names no aggregate in a request, so only the topic can tell the worker."""
    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), cloud.url)
    cloud.callback(transport.cleanup)
    client = oslo_messaging.get_rpc_client(transport, oslo_messaging.Target(exchange="scheduler"))
    return lambda aggregate: client.prepare(topic=f"scheduler.{aggregate}")


def place(client):
    return hosts_of(client.call({}, "select_destinations", request=ask()))


def fleet_of(names):
    return {"hosts": list(map(host, names)), "aggregates": {name: governed(name) for name in names}}


@pytest.mark.timeout(400)  # for the broker to create 600 quorum queues
def test_one_worker_serves_200_aggregates_with_a_few_threads_and_connections(
    cloud_on, sqlite_ledger, rabbitmq
):
    cloud = cloud_on(sqlite_ledger, rabbitmq.url_of(virtual_host="many", login=GUEST))
    names = [f"a{number}" for number in range(201)]
    cloud.seed(fleet_of(names[:200]))
    worker, to = cloud.spawn("worker"), plain_caller(cloud)
    wait_until(lambda: "Serving" in worker.log or worker.poll(), seconds=300)
    assert [place(to(name)) for name in names[:200]] == [[name] for name in names[:200]]
    process = psutil.Process(worker.pid)
    assert process.num_threads() < 40 + psutil.cpu_count()  # NumPy may have one for each core
    assert len(process.net_connections()) < 20

    cloud.client.apply(fleet_of(names[1:]), prune=True)
    worker.wait_for("Serving a1, ")
    with rabbitmq.connect("many") as connection:
        channel = connection.channel()
        queues = [channel.queue_declare(f"scheduler.{name}", passive=True) for name in names]
    assert [queue.consumer_count for queue in queues] == [0] + [1] * 200
    assert [place(to(name)) for name in ("a1", "a200")] == [["a1"], ["a200"]]
    worker.terminate()
    assert worker.wait(60) == 0
    assert " ERROR " not in worker.log


def test_calls_that_wait_for_another_worker_hold_up_no_other_topic(cloud, tmp_path):
    gate, plugin = Gate(tmp_path), {"name": f"{MODULE}.Gate", "folder": str(tmp_path)}
    aggregates = {"slow": governed("s", stack="gated"), "label": {"hosts": "s"}}
    cloud.seed(fleet_of(["own"]))
    cloud.seed(
        {"hosts": [host("s")], "stacks": {"gated": {"filters": [plugin]}}, "aggregates": aggregates}
    )
    cloud.worker("slow")
    cloud.spawn("worker", "--aggregate=label", "--aggregate=own").wait_for("Serving")
    to = plain_caller(cloud)
    for _ in range(40):
        to("label").cast({}, "select_destinations", request=ask())
    wait_until(gate.entries)
    assert place(to("own").prepare(timeout=15)) == ["own"]
    gate.open()
    wait_until(lambda: len(cloud.client.list_claims()) == 41)


def test_a_topic_whose_queue_is_deleted_is_served_again_and_so_are_the_rest(cloud):
    cloud.seed(fleet_of(["a", "b"]))
    cloud.worker()
    with cloud.broker.connect() as connection:
        connection.channel().queue_delete("scheduler.a")

    def is_served():
        with contextlib.suppress(amqp.NotFound):
            return cloud.consumers("scheduler.a")

    wait_until(is_served)
    to = plain_caller(cloud)
    assert [place(to(name)) for name in "ab"] == [["a"], ["b"]]


def test_a_declaration_that_is_refused_at_first_costs_the_other_topics_nothing(
    cloud_on, sqlite_ledger, rabbitmq
):
    if rabbitmq.is_strict:
        pytest.skip("oslo.messaging falls back to transient queues")
    with rabbitmq.connect("mixed") as connection:
        connection.channel().exchange_declare("scheduler", "topic", auto_delete=False)
    url = rabbitmq.url_of(virtual_host="mixed", login=GUEST, amqp_durable_queues=True)
    cloud = cloud_on(sqlite_ledger, url)
    cloud.seed(fleet_of(["old"]))
    worker = cloud.worker()
    cloud.client.apply(fleet_of(["new"]))
    worker.wait_for("Serving default, new, old")
    assert "could not be declared" in worker.log
    to = plain_caller(cloud)
    assert [place(to(name)) for name in ("old", "new")] == [["old"], ["new"]]
    assert select(cloud.client)


def test_topics_are_added_to_those_that_were_served_before_the_connection_broke(
    cloud_on, sqlite_ledger, rabbitmq, relay
):
    first, second = relay(), relay()
    cloud = cloud_on(sqlite_ledger, rabbitmq.url_of(first.address, second.address, login=GUEST))
    cloud.seed(fleet_of(["old"]))
    first.open()
    worker = cloud.worker()
    second.open()
    first.close()
    cloud.seed(fleet_of(["new"]))
    worker.wait_for("Serving default, new, old")
    to = plain_caller(cloud)
    assert [place(to(name)) for name in ("old", "new")] == [["old"], ["new"]]
