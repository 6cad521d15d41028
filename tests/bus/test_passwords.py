"""No part of the broker's password reaches a log or an error. Each part holds the word `hush`."""

import logging
import traceback

import pytest

from scheduler import Client, errors
from tests.support.cloud import write_config
from tests.support.furnished import PASSWORD, USER
from tests.support.shapes import select
from tests.support.waiting import wait_until


@pytest.fixture
def talkative(tmp_path):
    """Arguments that make every library log all that it has to say."""
    file = write_config(
        tmp_path / "debug.conf",
        DEFAULT={"debug": "true", "default_log_levels": ""},
        agent={"host": "node", "probes": "cpu, memory"},
    )
    return ["--debug", f"--config-file={file}"]


def test_any_password_and_virtual_host_work_and_stay_out_of_the_logs(
    cloud_on, sqlite_ledger, rabbitmq, relay, talkative
):
    addresses = relay().address, f"127.0.0.1:{rabbitmq.port}"
    cloud = cloud_on(sqlite_ledger, rabbitmq.url_of(*addresses, virtual_host="odd/%41?#;"))
    worker, agent = cloud.spawn("worker", *talkative), cloud.spawn("agent", *talkative)
    worker.wait_for("Serving")
    wait_until(lambda: cloud.host("node"))
    assert select(cloud.client, vcpus=1, ram=1)["host"] == "node"
    for process in (worker, agent):
        assert "Start from server" in process.log  # py-amqp's, at the level debug
        assert "hush" not in process.log


def test_a_wrong_password_and_a_dead_host_are_reported_without_it(
    cloud_on, sqlite_ledger, rabbitmq, relay, talkative
):
    addresses = relay().address, f"127.0.0.1:{rabbitmq.port}"
    cloud = cloud_on(sqlite_ledger, rabbitmq.url_of(*addresses, login=(USER, PASSWORD + "x")))
    processes = [cloud.spawn(name, *talkative) for name in ("worker", "agent", "status")]
    assert processes[-1].wait(60) == 4
    assert "Traceback" in processes[-1].log
    for process in processes:
        assert "hush" not in process.wait_for("ACCESS_REFUSED").log


@pytest.mark.parametrize(
    "url",
    [
        *(
            f"rabbit://me:{password}@127.0.0.1:1/"
            for separator in "/?#,"
            for password in (
                f"hush{separator}hush",
                f"{separator}hush",
                f"77{separator}hush",
                f"hush@hush{separator}hush",
            )
        ),
        "rabbit://me:[hush]@127.0.0.1:1/",
        "rabbit://me:hush:hush/",
        "rabbit://me:hush127.0.0.1:1/",
        "rabbit://me:hush@127.0.0.1:99999/",
        "rabbit://me:hush@127.0.0.1:1,127.0.0.1:2/",
        "rabbit:/me:hush@127.0.0.1:1/",
        "me:hush@127.0.0.1:1",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(errors.InvalidConfig, match=r"must be like .* percent-encoded") as raised:
        Client(url)
    assert "hush" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rabbit://", "localhost:5672"),
        ("rabbit://me:hush@hush:$%!@a_b.example/?ssl=true", "a_b.example:5672"),
        ("rabbit://me@example:hush@b:2,\nme:@[::1]:1/x", "b:2,[::1]:1"),
        ("rabbit://me:@a,me:@b:2,/x", "a:5672,b:2"),
        ("rabbit://me@a,me@b//", "a:5672,b:5672"),
    ],
)
def test_a_client_names_only_the_hosts_of_its_url(url, name):
    with Client(url) as client:  # which does not connect until it is called
        assert str(client) == f"the broker at {name}"
