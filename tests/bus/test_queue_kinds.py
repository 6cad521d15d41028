"""Quorum queues, and what happens when the options and the broker disagree about them."""

import logging
import re
import uuid

import amqp
import pytest

from scheduler import Client, errors
from tests.support.cloud import write_config
from tests.support.servers import QUORUM
from tests.support.shapes import host, select

CLASSIC = dict.fromkeys(QUORUM, "false")
OPTIONS = "rabbit_quorum_queue and rabbit_transient_quorum_queue"


@pytest.fixture
def strict(rabbitmq):
    if not rabbitmq.is_strict:
        pytest.skip("needs --quorum-queues, as in tools/test-rabbitmq4")
    return rabbitmq


def last_words(cloud, url):
    file = write_config(cloud.folder / f"{uuid.uuid4()}.conf", DEFAULT={"transport_url": url})
    worker = cloud.spawn("worker", f"--config-file={file}")
    assert worker.wait(60) == 2
    assert "Traceback" not in worker.log
    return worker.log.splitlines()[-1]


def test_a_strict_broker_does_deny_transient_queues(strict):
    with strict.connect() as connection, pytest.raises(amqp.InternalError, match="nonexcl_queues"):
        connection.channel().queue_declare("transient", durable=False)


def test_whoever_forgets_the_options_is_told_and_leaves_the_bus_usable(
    strict, cloud_on, sqlite_ledger
):
    cloud = cloud_on(sqlite_ledger, strict.url_of(virtual_host="forgetful"))
    advice = f"denies transient queues: set .* {OPTIONS} to true"
    assert OPTIONS in last_words(cloud, strict.url_of(virtual_host="forgetful", **CLASSIC))
    cloud.worker()
    for forgotten in QUORUM:
        url = strict.url_of(virtual_host="forgetful", **{forgotten: "false"})
        with Client(url) as client, pytest.raises(errors.InvalidConfig, match=advice):
            client.list_hosts()
    cloud.broadcast(host("h"))
    assert select(cloud.client)["host"] == "h"


def test_a_worker_with_quorum_queues_says_that_the_bus_was_set_up_without(
    rabbitmq, cloud_on, sqlite_ledger
):
    with rabbitmq.connect("classic") as connection:
        connection.channel().exchange_declare("scheduler", "topic", auto_delete=False)
    said = last_words(cloud_on(sqlite_ledger), rabbitmq.url_of(virtual_host="classic", **QUORUM))
    assert "InvalidConfig: this bus was set up with other options" in said
    assert OPTIONS in said


def test_a_node_without_quorum_queues_says_that_the_bus_was_set_up_with_them(rabbitmq):
    with Client(rabbitmq.url_of(virtual_host="quorum", **QUORUM)) as client:
        client.update_capabilities(host("h"))
    with (
        Client(rabbitmq.url_of(virtual_host="quorum", **CLASSIC)) as client,
        pytest.raises(errors.InvalidConfig, match=f"the same .* {OPTIONS}"),
    ):
        client.update_capabilities(host("h"))


def test_a_callers_reply_queue_outlives_it_by_only_five_minutes(cloud, caplog):
    caplog.set_level(logging.DEBUG, "oslo.messaging._drivers.impl_rabbit")
    cloud.worker()
    cloud.client.list_hosts()
    queue = re.search(r"reply_\w+", caplog.text)[0]
    # A refusal is the only way that AMQP has to show a queue's arguments.
    with (
        cloud.broker.connect() as connection,
        pytest.raises(amqp.PreconditionFailed, match=r"'x-expires'.* current is .*'300000'"),
    ):
        connection.channel().queue_declare(queue, durable=cloud.broker.is_strict, auto_delete=False)
