"""The funnel, the nearest miss, `why`, and previews."""

from datetime import timedelta

import pytest

from scheduler import Simulation, errors
from tests.support.plugins import MODULE
from tests.support.shapes import (
    TENANT,
    ask,
    governed,
    host,
    hosts_of,
    in_order,
    refusal,
    select,
    stacked,
    start,
)


def funnel(answer):
    return [(stage["stage"], stage["dropped"], stage["left"]) for stage in answer["funnel"]]


def test_the_funnel_accounts_for_every_host_whatever_the_limit():
    hosts = [
        host("off"),
        host("arm", capabilities={"arch": "arm"}),
        host("small", ram=1, capabilities={"arch": "x86"}),
        host("db", ram=2048, capabilities={"arch": "x86", "role": "db"}),
        host("best", capabilities={"arch": "x86"}),
        host("next", ram=32768, vcpus=128, capabilities={"arch": "x86"}),
    ]
    simulation = stacked(
        hosts,
        filters=[f"{MODULE}.RoleFilter", "ComputeCapabilitiesFilter"],
        weighers={"RAMWeigher": 2, "CPUWeigher": -1},
    )
    simulation.disable_host("off", "fan")
    explanation = simulation.explain(ask(specs={"arch": "x86"}), limit=1)
    assert funnel(explanation) == [
        ("aggregate", 0, 6),
        ("disabled", 1, 5),
        ("down", 0, 5),
        ("ComputeCapabilitiesFilter: arch", 1, 4),
        ("capacity: VCPU", 0, 4),
        ("capacity: MEMORY_MB", 1, 3),
        (f"{MODULE}.RoleFilter", 1, 2),
    ]
    assert explanation["ranked"] == [{"host": "best", "score": 1.5}]
    assert explanation["shares"] == {"best": {"RAMWeigher": 2, "CPUWeigher": -0.5}}
    assert explanation["nearest_miss"] is None


def nearest(simulation, request):
    miss = simulation.explain(request)["nearest_miss"]
    return miss and (miss["relax"], miss["host"], miss["why"])


def test_the_nearest_miss_is_the_smallest_shortfall_of_a_host_that_fails_nothing_else():
    hosts = [
        *(host(f"cpu{number}") for number in range(5)),
        host("far", gpus=2, ram=100),
        host("near", gpus=2, ram=1000),
        host("nearer-but-short-twice", gpus=1, ram=1023),
    ]
    assert nearest(Simulation({"hosts": hosts}), ask(gpus=2)) == (
        "capacity: MEMORY_MB",
        "near",
        "short of MEMORY_MB (wanted 1024, 1000 free)",
    )


def test_there_is_no_nearest_miss_when_no_one_constraint_would_do():
    simulation = Simulation({"hosts": [host("a", ram=1)], "disabled": {"a": "fan"}})
    assert nearest(simulation, ask()) is None
    assert nearest(simulation, ask(ram=1)) == ("disabled", "a", "disabled: fan")


def test_a_nearest_miss_is_proven_against_trees_and_per_host_plugins():
    hosts = [host("vetoed", ram=1000, capabilities={"role": "db"}), host("willing", ram=10)]
    simulation = stacked(hosts, filters=[f"{MODULE}.RoleFilter"])
    assert nearest(simulation, ask())[:2] == ("capacity: MEMORY_MB", "willing")
    assert nearest(simulation, ask(ram=500, ignore_hosts=["willing"]))[0] == f"{MODULE}.RoleFilter"
    simulation.delete_host("willing")
    assert nearest(simulation, ask()) is None


def test_the_nearest_miss_of_several_instances_lets_all_of_them_fit():
    hosts = [
        host("one", gpus=1, topology={"zone": "z1"}),
        host("off", gpus=1, topology={"zone": "z1"}),
        host("far", gpus=3),
    ]
    simulation = Simulation({"hosts": hosts, "disabled": {"off": "fan"}})
    request = ask(gpus=1, vcpus=20, availability_zone="z1")
    assert nearest(simulation, request | {"count": 4})[:2] == ("availability_zone", "far")
    assert nearest(simulation, request | {"count": 5}) is None


def test_looking_for_the_nearest_miss_does_not_turn_a_refusal_into_a_failure():
    simulation = stacked([host("a", ram=1)], filters=[f"{MODULE}.FailingFilter"])
    assert "short of MEMORY_MB" in str(refusal(simulation, ask()))


def test_why_shows_the_decision_as_it_was_made(ledger, connect):
    client = connect(ledger)
    first = governed("full", accepts={})
    client.apply({"hosts": [host("full", ram=1), *in_order("ab")], "aggregates": {"first": first}})
    client.select_destinations(ask("u1", "u2", vcpus=64, hints={"odd": 1}, project_id="ml"))
    client.release("u2")
    client.delete_host("b")

    decision = connect(ledger).why("u2")
    assert (decision["outcome"], decision["host"], decision["aggregate"]) == (
        "placed",
        "b",
        "default",
    )
    assert (decision["policy_version"], decision["hints"]) == (1, {"odd": "ignored"})
    assert ("capacity: VCPU", 1, 1) in funnel(decision)
    shares = {"RAMWeigher": 1, "DeviceWeigher": 0}
    assert decision["ranked"] == [{"host": "b", "score": 1, "shares": shares}]
    (tried,) = decision["tried"]
    assert (tried["aggregate"], funnel(tried)[-1]) == ("first", ("capacity: MEMORY_MB", 1, 0))
    assert client.why(decision["request_id"]) == client.why("u1")
    assert client.why("u1")["host"] == "a"


def test_every_refusal_carries_an_id_of_its_own_even_from_one_context(connect, sqlite_ledger):
    client = connect(sqlite_ledger, context={"request_id": "req-1"})
    errors_ = [refusal(client, ask("u1"))]
    client.apply({"hosts": [host("a", gpus=1), host("b")]})
    errors_.append(refusal(client, ask("u1", gpus=2)))
    select(client, "u1", gpus=1)
    with pytest.raises(errors.NoValidHost) as raised:
        client.claim_alternate("u1", "b")
    errors_.append(raised.value)

    assert errors_[0].request_id == "req-1"
    for error in errors_:
        decision = client.why(error.request_id)
        assert str(error) == f"{decision['refusal']} (request {decision['request_id']})"
    assert client.why(errors_[1].request_id)["tried"][0]["nearest_miss"]["host"] == "a"
    earlier = client.why("u1")["earlier"]
    assert [entry["outcome"] for entry in earlier] == ["placed", "refused", "refused"]


def test_a_repeat_is_no_new_decision():
    simulation = Simulation({"hosts": [host("a")]})
    for _ in range(2):
        select(simulation, "u1")
    assert simulation.why("u1")["earlier"] == []


def test_a_tenant_learns_why_but_of_no_other_host_or_project(connect, sqlite_ledger):
    operator, tenant = connect(sqlite_ledger), connect(sqlite_ledger, context=TENANT)
    operator.apply({"hosts": in_order(["alpha", "bravo"], gpus=1)})
    theirs = refusal(operator, ask("theirs", gpus=2, project_id="web"))
    refused = tenant.why(refusal(tenant, ask(gpus=2)).request_id)
    assert refused["tried"][0]["nearest_miss"] == {"relax": "capacity: PGPU"}
    select(tenant, "ours")
    placed = tenant.why("ours")
    assert placed["host"] == "alpha"
    assert "alpha" not in str(refused) and "bravo" not in str([refused, placed])
    for key in ("theirs", theirs.request_id):
        with pytest.raises(errors.NotFound):
            tenant.why(key)
    with pytest.raises(errors.Forbidden):
        connect(sqlite_ledger, context={"user_id": "no-project"}).why("theirs")


def test_a_decision_is_kept_for_the_stated_time():
    simulation = Simulation({"hosts": [host("a")]}, decision_retention=3600)
    start(simulation, "u1")
    simulation.advance(3600)
    assert simulation.why("u1")["host"] == "a"
    simulation.advance(1)
    with pytest.raises(errors.NotFound, match="the last 100,000 are kept, for 1h"):
        simulation.why("u1")


@pytest.fixture
def spread():
    """Four instances, spread over two hosts that are alike."""
    simulation = Simulation({"hosts": [host("a", gpus=4), host("b", gpus=4)]})
    for number in range(4):
        start(simulation, f"u{number}", gpus=1)
    return simulation


def outcomes(preview):
    return {change["instance_uuid"]: change["outcome"] for change in preview["changes"]}


def test_a_preview_of_what_makes_no_difference_shows_none(spread):
    spread.update_capabilities(host("newcomer", gpus=4))
    preview = spread.preview({"flavors": {"m1": {}}})
    assert (preview["replayed"], preview["changes"]) == (4, [])
    assert [entry["path"] for entry in preview["diff"]] == ["flavors.m1"]


def test_a_preview_shows_what_would_land_elsewhere_and_changes_nothing(spread):
    def everything():
        return (
            spread.export(),
            spread.list_policy_versions(),
            spread.list_claims(),
            spread.why("u3"),
        )

    before, real = everything(), {c["instance_uuid"]: c["host"] for c in spread.list_claims()}
    preview = spread.preview({"stacks": {"default": {"weighers": {"RAMWeigher": -1}}}})
    assert outcomes(preview) == {uuid: "elsewhere" for uuid in real if real[uuid] != real["u0"]}
    for change in preview["changes"]:
        assert change["before"]["host"] == real[change["instance_uuid"]]
        assert change["after"] == {"host": real["u0"], "aggregate": "default", "whole": False}
    assert everything() == before


def test_a_preview_shows_what_would_be_refused_once_those_before_it_are_placed(spread):
    for name in "ab":
        listed = [claim["instance_uuid"] for claim in spread.list_claims(name)]
        spread.update_capabilities(host(name, gpus=4, instances=listed))
    cap = {"name": "NumInstancesFilter", "max_instances_per_host": 1}
    preview = spread.preview(
        {"stacks": {"default": {"filters": [cap], "weighers": ["RAMWeigher"]}}}
    )
    assert outcomes(preview) == {"u2": "refused", "u3": "refused"}
    assert "2 at max_instances_per_host" in preview["changes"][0]["why"]


def test_a_preview_shows_a_refused_request_that_would_now_be_placed(spread):
    refusal(spread, ask("big", gpus=8))
    assert outcomes(spread.preview({"hosts": [host("c", gpus=8)]}, limit=1)) == {"big": "placed"}
    assert len(spread.list_hosts()) == 2


def test_in_a_preview_an_instance_that_has_gone_gives_its_room_back():
    simulation = Simulation({"hosts": in_order("ab", gpus=1), "flavors": {"m1": {}}})
    for uuid in ("u1", "u2", "u1"):
        start(simulation, uuid, gpus=1)
        simulation.release(uuid)
    assert hosts_of(simulation.select_destinations({"flavor": "m1"})) == ["a"]
    changes = simulation.preview({"disabled": {"a": "fan"}}, prune=True)["changes"]
    assert [change["outcome"] for change in changes] == ["elsewhere"] * 3 + ["refused"]
    assert "no flavor is named 'm1'" in changes[-1]["why"]


def test_a_preview_holds_the_room_of_past_instances_for_as_long_as_they_did(ledger, connect):
    client = connect(ledger)
    client.apply({"hosts": [host("a", vcpus=4)]})
    for batch in ("ab", "c", "de"):
        for uuid in batch:
            start(client, uuid)
            client.begin_move(uuid, {"resize": {"memory_mb": 1}})
            client.confirm_move(uuid)
        for uuid in batch:
            client.release(uuid)
    quarter = {"aggregates": {"default": {"metadata": {"cpu_allocation_ratio": 0.25}}}}
    assert outcomes(client.preview(quarter)) == {"b": "refused", "e": "refused"}


def test_a_preview_shows_an_instance_that_would_take_its_whole_host():
    simulation = Simulation({"hosts": [host("a")]})
    select(simulation, "u1")
    (change,) = simulation.preview({"stacks": {"default": {"driver": "baremetal"}}})["changes"]
    assert (change["before"]["whole"], change["after"]["whole"]) == (False, True)


def test_a_large_refusal_does_not_crowd_out_the_record():
    simulation = Simulation({"hosts": [host("a")]}, max_decisions=100)
    select(simulation, "u1")
    refusal(simulation, ask(*map(str, range(1000)), vcpus=99))
    assert [simulation.why(uuid)["outcome"] for uuid in ("u1", "999")] == ["placed", "refused"]


def test_a_preview_checks_the_file_as_apply_does(spread):
    with pytest.raises(errors.InvalidPolicy, match="did you mean 'JsonFilter'"):
        spread.preview({"stacks": {"s": {"filters": ["JsonFiltr"]}}})
    assert "did you mean 'a'" in spread.preview({"disabled": {"A": "fan"}})["warnings"][0]


def test_decisions_are_found_by_time():
    cloud = Simulation({"hosts": [host("h")]})
    for day in ("mon", "tue", "wed"):
        select(cloud, day)
        cloud.advance(86_400)

    def found(**times):
        return [one["instance_uuid"] for one in cloud.list_decisions(**times)]

    assert found(since="2d") == found(since=timedelta(days=2)) == ["wed", "tue"]
    assert found(since="2d", until="1d") == ["tue"]
    assert found(until=cloud.now - timedelta(days=2)) == ["mon"]
    for text, cause in {"yesterday": "must be how long ago", "2030-01-31": "no time zone"}.items():
        with pytest.raises(errors.InvalidRequest, match=f"^since: .*{cause}"):
            found(since=text)
