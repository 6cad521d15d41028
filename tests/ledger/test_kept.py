"""Every ledger that an earlier release wrote opens whole, on each database."""

import json

import pytest

from scheduler import errors
from scheduler._ledger import schema
from scheduler._model.context import TRIES
from tests.support.kept import KEPT, RELEASES, Witness, restore
from tests.support.ledgers import execute, migrate
from tests.support.shapes import ask, host, hosts_of, select


@pytest.fixture
def upgraded(empty):
    def upgraded(name):
        assert (restore(name, empty), schema.FORMAT) == migrate(empty)
        return empty

    return upgraded


def answers_of(release):
    return list(map(json.loads, (KEPT / f"{release}.jsonl").read_text().splitlines()))


def as_then(now, then):
    """Without the keys that later releases have added."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_then(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_then, now, then))
    return now


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_ledger_gives_the_answers_that_it_gave(release, upgraded):
    answers = answers_of(release)
    with Witness(upgraded(release), answers[0]["at"]) as cloud:
        for asked in answers:
            _, call, arguments, then = asked.values()
            assert as_then(cloud.ask(call, arguments), then) == then, (call, arguments)


def test_what_0_1_0_left_unfinished_goes_on(upgraded):
    with Witness(upgraded("0.1.0"), answers_of("0.1.0")[0]["at"]) as cloud:
        cloud.service.hear([host("gpu-1", boot_id="first", seq=10**6)], cloud.now)
        assert "gpu-1/numa0" in cloud.get_host("gpu-1")["providers"], "that boot was replaced"
        with pytest.raises(errors.Unavailable, match="abandoned"):
            select(cloud.acting_as({TRIES: ["lost-send"]}))
        with pytest.raises(errors.Conflict, match="has members under anti-affinity at rack"):
            select(cloud, group={"name": "anti-affinity", "policy": "affinity"})
        assert cloud.confirm_move("queried")["state"] == "active"
        assert cloud.release("overstayed-0")["released"]

        cloud.now += 7200
        assert "pending" not in {claim["instance_uuid"] for claim in cloud.list_claims()}
        assert cloud.get_lease("later")["state"] == "active"
        assert sorted(hosts_of(cloud.select_destinations({"lease": "later"}))) == [
            "batch-1",
            "batch-2",
        ]


def test_a_ledger_of_format_1_opens_whole(upgraded, connect):
    client = connect(upgraded("format-1"), host_timeout=10**9)
    claims = [(c["instance_uuid"], c["host"], c["state"]) for c in client.list_claims()]
    assert claims == [("waiting", "cpu-01", "pending"), ("running", "gpu-01", "active")]
    assert client.get_host("gpu-01")["free"] == {"PGPU": 1, "VCPU": 5}
    assert [(entry["version"], entry["author"]) for entry in client.list_policy_versions()] == [
        (2, None),
        (1, None),
    ]
    assert client.export()["disabled"] == {"cpu-02": "fan repair"}
    shares = client.explain(ask(aggregate="gpu", ram=0))["shares"]
    assert shares == {"gpu-01": {"GPUWeigher": -1, "RAMWeigher": 0}}
    repeat = client.select_destinations({"flavor": "m1", "instances": [{"uuid": "waiting"}]})
    assert repeat["selections"][0]["claim_id"] == client.list_claims()[0]["claim_id"]
    bigger = {"flavor": {"vcpus": 7, "extra_specs": {"gpus": 1}}}
    assert client.begin_move("running", bigger)["hints"] == {"different_host": "honored"}


def test_a_ledger_of_format_2_opens_whole_and_shuts_out_its_old_workers(upgraded, connect):
    url = upgraded("format-2")
    client = connect(url)
    assert execute(url, "SELECT oldest_usable_format FROM head") == [(schema.FORMAT,)]
    assert [claim["move"] for claim in client.list_claims()] == [None, "source", "destination"]
    assert client.why("w1")["host"] == "a"
    client.confirm_move("w2")
    assert select(client, ram=0, group={"name": "web", "policy": "anti-affinity"})["host"] == "b"
    # That spec was ignored then. Its flavor still opens, and is refused only on use.
    assert client.get_flavor("odd")["extra_specs"] == {"resources:VGPU": "some"}
    with pytest.raises(errors.InvalidRequest, match="resources:VGPU: must be a whole number"):
        client.select_destinations({"flavor": "odd"})


def test_a_ledger_of_format_3_opens_whole_and_takes_leases(upgraded, connect):
    url = upgraded("format-3")
    client = connect(url)
    assert execute(url, "SELECT oldest_usable_format FROM head") == [(schema.FORMAT,)]
    (claim,) = client.list_claims()
    assert claim["allocations"] == {"a": {"VCPU": 6}, "ceph": {"DISK_GB": 40}}
    assert (claim["state"], claim["lease_id"], claim["overstays"]) == ("active", None, False)
    web = {"name": "web", "policy": "anti-affinity", "level": "rack"}
    lease = client.create_lease(ask(ram=0, group=web, project_id="ml"), "now", "1h")
    assert hosts_of(connect(url).get_lease(lease["id"])) == ["b"]
    assert [event["cursor"] for event in client.list_lease_events()] == [1]
