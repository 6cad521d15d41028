"""An outage is `Unavailable`, and says what is out. Only a deadline would say "no answer"."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler import Client, errors
from tests.support.plugins import MODULE
from tests.support.servers import free_ports
from tests.support.shapes import governed, host, select
from tests.support.waiting import wait_until


def test_nobody_serving_is_unavailable_and_leaves_no_call_behind(cloud):
    aggregates = {"served": governed("a"), "deserted": governed("b", priority=1)}
    cloud.seed({"hosts": [host("a"), host("b")], "aggregates": aggregates})
    _, leaving = cloud.workers("served", "deserted")
    select(cloud.client, "u1", aggregate="deserted")
    leaving.kill()
    for aggregate in ("deserted", None):
        with pytest.raises(errors.Unavailable, match="no worker serves aggregate 'deserted'"):
            select(cloud.client, aggregate=aggregate)
    cloud.worker("deserted")
    select(cloud.client, "u2", aggregate="deserted")
    assert [claim["instance_uuid"] for claim in cloud.client.list_claims()] == ["u1", "u2"]


def test_a_broker_that_is_not_there_is_unavailable():
    (port,) = free_ports(1)
    with (
        Client(f"rabbit://me:secret@127.0.0.1:{port}/") as client,
        pytest.raises(
            errors.Unavailable, match=f"^the broker at 127.0.0.1:{port} cannot"
        ) as raised,
    ):
        select(client)
    assert "secret" not in str(raised.value)


def test_scenario_4_a_call_whose_worker_dies_is_repeated_and_makes_one_claim(cloud, tmp_path):
    gate = {"name": f"{MODULE}.Gate", "folder": str(tmp_path)}
    cloud.seed({"hosts": [host("h")], "stacks": {"default": {"filters": [gate]}}})
    doomed = cloud.worker()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(select, cloud.client)
        wait_until((tmp_path / "entered").exists)
        cloud.worker()
        doomed.kill()
        (tmp_path / "open").touch()
        assert [call.result()["claim_id"]] == [c["claim_id"] for c in cloud.client.list_claims()]


def test_scenario_4_a_call_that_is_repeated_while_it_still_runs_makes_one_claim(cloud, tmp_path):
    gate = {"name": f"{MODULE}.Gate", "folder": str(tmp_path)}
    cloud.seed({"hosts": [host("h")], "stacks": {"default": {"filters": [gate]}}})
    cloud.workers(None, None)
    with pytest.raises(errors.Unavailable, match="no answer within 4 s"):
        select(cloud.connect(timeout=4), "u1")
    (tmp_path / "open").touch()
    # These wait their turn behind the two abandoned tries, one on each worker.
    answers = [select(cloud.client, "u1")["claim_id"] for _ in range(2)]
    assert [claim["claim_id"] for claim in cloud.client.list_claims()] * 2 == answers


def test_everything_comes_back_by_itself_after_the_broker_freezes_and_restarts(cloud):
    worker, client, broker = cloud.worker(), cloud.client, cloud.broker
    cloud.broadcast(host("before"))
    try:
        broker.send_signal(signal.SIGSTOP)
        with pytest.raises(errors.Unavailable, match="the broker at"):
            select(client, "lost")
        broker.stop()
        with pytest.raises(errors.Unavailable, match="the broker at"):
            client.update_capabilities(host("lost"))
    finally:
        broker.stop()
        broker.start()
    worker.wait_for("Reading broadcasts from", times=2)

    def is_back():
        with contextlib.suppress(errors.Unavailable):
            return client.list_hosts()

    wait_until(is_back)
    cloud.broadcast(host("after", gpus=1))
    assert select(client, "u1", gpus=1)["host"] == "after"
    assert [claim["instance_uuid"] for claim in client.list_claims()] == ["u1"]
