"""Policy that changes under running workers."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler import errors
from tests.support.plugins import MODULE
from tests.support.shapes import TENANT, ask, governed, host, refusal, select
from tests.support.waiting import wait_until

STACKS = {"spread": {"weighers": {"RAMWeigher": 1}}, "pack": {"weighers": {"RAMWeigher": -1}}}


def test_a_stack_is_swapped_under_load(cloud):
    hosts = [host("large", vcpus=10**6, ram=10**9), host("small", vcpus=10**6, ram=10**8)]
    # Every call first walks through `full`, so some of them cross between workers mid-change.
    aggregates = {"full": governed("none", accepts={}), "pool": governed("*l*", stack="spread")}
    cloud.seed({"hosts": [*hosts, host("none", ram=1)], "stacks": STACKS, "aggregates": aggregates})
    workers = cloud.workers("full", "pool", None)
    done, answers = threading.Event(), []
    #: The host that the policy in force leads to, or None while a change is on its way.
    expected = ["large"]

    def load():
        client = cloud.connect()
        while not done.is_set():
            began = len(expected)
            chosen = select(client)["host"]
            answers.append((began, expected[-1] if len(expected) == began else None, chosen))

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            for stack, leads_to in [("pack", "small"), ("spread", "large")] * 3:
                expected.append(None)
                cloud.client.update_aggregate("pool", {"stack": stack})
                expected.append(leads_to)
                wait_until(
                    lambda: (
                        any(one.done() for one in loads)
                        or sum(began == len(expected) for began, _, _ in answers) >= 10
                    )
                )
        finally:
            done.set()
    assert [one.exception() for one in loads] == [None] * 4
    judged = [(wanted, chosen) for _, wanted, chosen in answers if wanted]
    assert len(judged) >= 60
    assert all(wanted == chosen for wanted, chosen in judged)
    assert len(cloud.client.list_claims()) == len(answers)
    assert not any("Traceback" in worker.log for worker in workers)
    wait_until(lambda: [w["policy_version"] for w in cloud.client.status()["workers"]] == [7] * 3)


def test_a_call_is_routed_anew_when_the_aggregate_that_has_it_stops_governing(cloud, gate):
    aggregates = {"doomed": governed("h", accepts={}), "rest": governed("g", stack="open")}
    cloud.seed({"hosts": [host("g")], "stacks": {"open": {}}, "aggregates": aggregates})
    entry = cloud.worker("ssd")
    cloud.seed({"aggregates": {"ssd": {"hosts": "*"}}})
    cloud.workers("doomed", "rest")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(select, cloud.client, aggregate="ssd")
        wait_until(gate.entries)
        rest = governed("*", stack="open")
        cloud.seed({"aggregates": {"rest": rest, "doomed": {}}})
        gate.open()
        assert call.result()["aggregate"] == "rest"
    assert "Conflict" not in entry.log


def test_status_shows_who_serves_what_and_flags_what_nobody_does(cloud):
    cloud.seed({"hosts": list(map(host, "ab")), "aggregates": {n: governed(n) for n in "ab"}})
    first, second = cloud.workers("a", "b")
    status = cloud.client.status()
    serving = {int(w["name"].rpartition(":")[2]): w["aggregates"] for w in status["workers"]}
    assert (serving, status["unserved"]) == ({first.pid: ["a"], second.pid: ["b"]}, [])

    cloud.client.apply({"hosts": [host("stray")]})
    assert cloud.client.status()["unserved"] == ["default"]
    second.kill()
    second.wait()
    wait_until(lambda: cloud.client.status()["unserved"] == ["b", "default"])
    command = cloud.spawn("status")
    assert command.wait(60) == 0
    assert "warning: nobody serves aggregate 'b'" in command.log
    assert f":{second.pid}: silent for" in command.log


def test_a_plugin_that_raises_fails_its_request_and_everything_else_goes_on(cloud):
    stacks = {"bad": {"filters": [{"name": f"{MODULE}.FailingFilter", "how": "exit"}]}}
    aggregates = {"bad": governed("b", stack="bad"), "good": governed("g", priority=1)}
    cloud.seed({"hosts": list(map(host, "bg")), "stacks": stacks, "aggregates": aggregates})
    worker = cloud.worker()
    failure = refusal(cloud.client, ask(aggregate="bad"), errors.SchedulerError)
    assert str(failure) == f"{MODULE}.FailingFilter failed: SystemExit: goodbye"
    assert select(cloud.client)["host"] == "g"
    cloud.client.update_aggregate("bad", {"stack": "default"})
    assert select(cloud.client, aggregate="bad")["host"] == "b"
    assert worker.poll() is None


def test_hints_moves_drains_previews_and_why_work_on_whichever_worker_takes_them(cloud, tmp_path):
    (tmp_path / "local_plugins.py").write_text(f"from {MODULE} import FloorWeigher")
    cloud.configure(plugin_modules="local_plugins")
    cloud.spawn("worker", "--aggregate=own", paths=[tmp_path]).wait_for("Serving")
    cloud.worker("plain")
    client = cloud.client
    fleet = {
        "hosts": [host("o1", gpus=1), host("o2", gpus=1), host("p")],
        "stacks": {"own": {"weighers": ["local_plugins.FloorWeigher"]}},
        "aggregates": {"own": governed("o*", stack="own"), "plain": governed("p", priority=1)},
    }
    client.apply(fleet)
    source = select(client, "u1", gpus=1, force_hosts=["o1"])["host"]

    # scheduler-any alternates between the two, and each round makes an odd number of calls on it.
    for _ in range(2):
        assert "floor" in [hint["name"] for hint in client.describe_hints()]
        assert client.begin_move("u1")["host"] == "o2"
        assert client.revert_move("u1")["host"] == source
        assert client.drain_host("o1")["instances"][0]["fits_on"] == "o2"
        client.enable_host("o1")
        assert client.preview({"disabled": {"o1": "fan"}})["changes"][0]["outcome"] == "refused"
        error = refusal(client, ask(hints={"odd": 1}, strict_hints=True), errors.HintNotHonored)
        assert [one["aggregate"] for one in client.why(error.request_id)["tried"]] == [
            "plain",
            "own",
        ]
        with pytest.raises(errors.InvalidPolicy, match="No module named 'local_plugins'"):
            client.update_aggregate("plain", {"stack": "own"})
    for name in ("unused", "unused too"):
        client.create_stack(name, fleet["stacks"]["own"])


def test_sighup_rereads_the_access_rules_and_a_misspelt_hint_is_noticed(cloud, tmp_path):
    worker, tenant = cloud.worker(), cloud.connect(context=TENANT)
    with pytest.raises(errors.Forbidden):
        tenant.list_hosts()
    cloud.client.apply({"stacks": {"default": {"filters": [f"{MODULE}.RoleFilter"]}}})
    (tmp_path / "policy.yaml").write_text("list_hosts: '@'\nhint:roll: '!'")
    worker.send_signal(signal.SIGHUP)
    worker.wait_for("for the rule hint:roll; did you mean 'role'?")
    assert tenant.list_hosts() == []
