"""URLs with several hosts. Relays stand in for the nodes of a cluster."""

import pytest

from scheduler import Client, errors
from tests.support.shapes import host, select


def test_calls_and_broadcasts_go_on_when_the_host_in_use_goes_away(
    cloud_on, sqlite_ledger, rabbitmq, relay
):
    dead, first, second = relay(), relay(), relay()
    url = rabbitmq.url_of(dead.address, first.address, second.address, virtual_host="failover")
    cloud = cloud_on(sqlite_ledger, url)
    first.open()
    worker = cloud.worker()
    cloud.broadcast(host("before"))
    assert select(cloud.client)["host"] == "before"

    second.open()
    first.close()
    worker.wait_for("Reading broadcasts from", times=2)
    cloud.broadcast(host("after", gpus=1))
    assert select(cloud.client, gpus=1)["host"] == "after"


@pytest.mark.parametrize("strategy", ["round-robin", "shuffle"])
def test_a_broadcast_finds_the_one_host_that_is_up(rabbitmq, relay, strategy):
    addresses = [*(relay().address for _ in range(9)), f"127.0.0.1:{rabbitmq.port}"]
    url = rabbitmq.url_of(*addresses, kombu_failover_strategy=strategy)
    for _ in range(5):  # each takes the hosts in an order of its own
        with Client(url) as client:
            client.update_capabilities(host("h"))


def test_when_no_host_will_do_the_error_says_what_is_wrong_with_each(rabbitmq, relay):
    dead, live = relay().address, f"127.0.0.1:{rabbitmq.port}"
    url = rabbitmq.url_of(dead, live, login=("guest", "wrong"))
    with Client(url) as client, pytest.raises(errors.Unavailable) as raised:
        client.update_capabilities(host("h"))
    assert raised.match(f"{dead}: [^;]*Connection refused")
    assert raised.match(f"{live}: [^;]*ACCESS_REFUSED")
