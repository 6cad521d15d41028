"""Resize and migration, and the anti-affinity that they must keep."""

import pytest

from scheduler import Simulation, errors
from tests.support import plugins
from tests.support.shapes import (
    TENANT,
    ask,
    free,
    governed,
    host,
    hosts_of,
    in_order,
    refusal,
    select,
    stacked,
    start,
)

APART = {"name": "web", "policy": "anti-affinity"}


@pytest.fixture
def simulation():
    simulation = Simulation({"hosts": in_order("abc", gpus=1)})
    start(simulation, "u1", gpus=1)
    return simulation


def gpus(client):
    return [free(client, name) for name in "abc"]


def held(client):
    return [(claim["host"], claim["move"]) for claim in client.list_claims()]


@pytest.mark.parametrize(("finish", "left"), [("confirm_move", "b"), ("revert_move", "a")])
def test_both_ends_are_held_however_long_it_takes_and_then_one(simulation, finish, left):
    destination = simulation.begin_move("u1", {})
    assert simulation.begin_move("u1", {}) == destination
    simulation.advance(10**6)
    assert (held(simulation), gpus(simulation)) == (
        [("a", "source"), ("b", "destination")],
        [0, 0, 1],
    )
    for _ in range(2):
        kept = getattr(simulation, finish)("u1", destination["claim_id"])
        assert (kept["host"], kept["state"]) == (left, "active")
    simulation.advance(10**6)
    assert held(simulation) == [(left, None)]
    assert sum(gpus(simulation)) == 2


def test_a_move_cannot_be_both_confirmed_and_reverted(simulation):
    with pytest.raises(errors.Conflict, match=r"is not moving$"):
        simulation.confirm_move("u1")
    simulation.begin_move("u1")
    simulation.confirm_move("u1")
    with pytest.raises(errors.Conflict, match="its last move was confirmed"):
        simulation.revert_move("u1")
    simulation.begin_move("u1")
    simulation.revert_move("u1")
    with pytest.raises(errors.Conflict, match="its last move was reverted"):
        simulation.confirm_move("u1")
    assert held(simulation) == [("b", None)]


def test_a_late_call_for_an_earlier_move_changes_nothing(simulation):
    source = simulation.list_claims()[0]["claim_id"]
    first = simulation.begin_move("u1")["claim_id"]
    simulation.confirm_move("u1")
    simulation.begin_move("u1")
    before = simulation.list_claims()
    for late in (simulation.confirm_move, simulation.revert_move):
        with pytest.raises(errors.NotFound):
            late("u1", first)
    assert not simulation.release("u1", source)["released"]
    assert simulation.list_claims() == before


@pytest.mark.parametrize("by", [None, "source", "destination"])
def test_a_release_in_the_middle_of_a_move_ends_both_hosts_at_zero(simulation, by):
    simulation.begin_move("u1", ask(gpus=1, ignore_hosts=["a"]))
    ids = {claim["move"]: claim["claim_id"] for claim in simulation.list_claims()}
    assert simulation.release("u1", ids.get(by))["released"]
    assert (held(simulation), gpus(simulation)) == ([], [1, 1, 1])
    with pytest.raises(errors.NotFound):
        simulation.confirm_move("u1")
    start(simulation, "u1", gpus=1)
    assert not any(simulation.release("u1", key)["released"] for key in ids.values())


@pytest.mark.parametrize(("finish", "left"), [("confirm_move", 2), ("revert_move", 4)])
def test_an_instance_does_not_compete_with_itself(finish, left):
    filters = [{"name": "NumInstancesFilter", "max_instances_per_host": 1}]
    simulation = stacked([host("lone", vcpus=8)], filters=filters)
    start(simulation, "u1", vcpus=4, group=APART)
    simulation.update_capabilities(host("lone", vcpus=8, used={"VCPU": 4}, instances=["u1"]))
    assert simulation.begin_move("u1", ask(vcpus=6, group=APART))["host"] == "lone"
    assert free(simulation, "lone", "VCPU") == 2
    getattr(simulation, finish)("u1")
    assert free(simulation, "lone", "VCPU") == left
    assert "anti-affinity" in str(refusal(simulation, ask(group=APART)))


def test_a_shrinking_instance_holds_its_old_size_until_that_is_confirmed():
    simulation = Simulation({"hosts": [host("lone", vcpus=8)]})
    start(simulation, "u1", vcpus=6)
    simulation.begin_move("u1", ask(vcpus=2))
    assert free(simulation, "lone", "VCPU") == 2
    simulation.confirm_move("u1")
    assert free(simulation, "lone", "VCPU") == 6


def test_a_resize_changes_only_what_it_names_and_a_whole_flavor_warns_of_what_it_drops(simulation):
    resized = simulation.begin_move("u1", {"resize": {"vcpus": 4, "extra_specs": {"x:y": 1}}})
    assert resized["allocations"] == {"a": {"PGPU": 1, "VCPU": 4, "MEMORY_MB": 1024}}
    simulation.revert_move("u1")
    assert simulation.begin_move("u1", {"flavor": {"vcpus": 4}})["warnings"] == [
        "the new flavor has no MEMORY_MB, PGPU, which the instance has now"
    ]


@pytest.mark.parametrize(("old", "new", "seen"), [(4, 6, 4), (4, 6, 6), (6, 2, 6), (6, 2, 2)])
def test_a_node_may_report_either_size_during_a_resize_in_place(old, new, seen):
    simulation = Simulation({"hosts": [host("lone", vcpus=8)]})
    start(simulation, "u1", vcpus=old)
    simulation.begin_move("u1", {"resize": {"vcpus": new}})
    simulation.update_capabilities(host("lone", vcpus=8, used={"VCPU": seen}, instances=["u1"]))
    assert free(simulation, "lone", "VCPU") == 2


def test_a_move_whose_instance_is_at_neither_end_shows_as_orphaned(simulation):
    def orphans_after_reports(**listed):
        for _ in range(2):
            simulation.advance(300)
            for name, instances in listed.items():
                simulation.update_capabilities(host(name, gpus=1, instances=instances))
        return [claim["move"] for claim in simulation.list_claims(orphans=True)]

    simulation.begin_move("u1")
    assert orphans_after_reports(a=["u1"], b=[]) == []
    assert orphans_after_reports(a=[], b=[]) == ["source", "destination"]


def test_once_a_migration_is_over_the_old_host_is_like_any_other(simulation):
    simulation.begin_move("u1")
    simulation.confirm_move("u1")
    assert simulation.claim_alternate("u1", "a")["host"] == "a"


def test_a_resize_in_place_keeps_its_device():
    cards = [{"name": f"gpu{n}", "inventory": {"PGPU": 1}} for n in range(2)]
    simulation = Simulation({"hosts": [host("h", children=cards)]})
    start(simulation, "first", gpus=1)
    before = start(simulation, "u1", gpus=1)["allocations"]
    simulation.release("first")
    assert simulation.begin_move("u1", ask(gpus=1, vcpus=2))["allocations"].keys() == before.keys()
    assert free(simulation, "h") == 1


def test_a_report_during_a_resize_in_place_conjures_no_capacity():
    simulation = Simulation()

    def report(gpus, instances):
        simulation.update_capabilities(host("h", capabilities={"gpus": gpus}, instances=instances))

    report(2, [])
    start(simulation, "u1", gpus=1)
    simulation.begin_move("u1", ask(gpus=2))
    report(1, ["u1"])
    assert free(simulation, "h") == 0
    assert [claim["state"] for claim in simulation.list_claims()] == ["pending", "active"]
    simulation.revert_move("u1")
    assert free(simulation, "h") == 1


def test_a_refused_move_changes_nothing_and_can_be_asked_about(simulation):
    before = simulation.list_claims(), simulation.explain(ask(hints={"same_host": "u1"}))
    with pytest.raises(errors.NoValidHost, match="2 in ignore_hosts, 1 where it already is") as no:
        simulation.begin_move("u1", {"ignore_hosts": ["b", "c"]})
    assert (simulation.list_claims(), simulation.explain(ask(hints={"same_host": "u1"}))) == before
    assert simulation.why(no.value.request_id)["call"] == "begin_move"


@pytest.mark.parametrize(
    ("request_", "error", "cause"),
    [
        ({"count": 2}, errors.InvalidRequest, "a move is for one instance"),
        ({"instances": [{"uuid": "u2"}]}, errors.InvalidRequest, "is not 'u1'"),
        ({"flavour": "x"}, errors.InvalidRequest, "request.flavour: unknown key; did you mean"),
        ({"resize": {"vcpus": 2}, "flavor": "m1"}, errors.InvalidRequest, "not both"),
        ({"resize": {"vcpu": 2}}, errors.InvalidRequest, "did you mean 'vcpus'"),
        (ask(vcpus=2), errors.Conflict, "is in another move"),
    ],
)
def test_a_bad_move(simulation, request_, error, cause):
    simulation.begin_move("u1")
    with pytest.raises(error, match=cause):
        simulation.begin_move("u1", request_)


def test_a_move_keeps_the_group_zone_hints_and_aggregate_that_it_was_placed_with():
    hosts = in_order(["src", "peer", "foe", "far", "outside", "right"], topology={"zone": "z1"})
    hosts[3]["topology"] = {"zone": "z2"}
    pool = governed("src", "peer", "foe", "far", "right")
    simulation = Simulation({"hosts": hosts, "aggregates": {"pool": pool}})
    start(simulation, "peer", group=APART, force_hosts=["peer"])
    start(simulation, "foe", force_hosts=["foe"])
    kept = {"availability_zone": "z1", "aggregate": "pool", "hints": {"different_host": "foe"}}
    start(simulation, "u1", group=APART, force_hosts=["src"], **kept)
    selection = simulation.begin_move("u1")
    assert (selection["host"], selection["alternates"]) == ("right", [])
    simulation.revert_move("u1")
    nulls = dict.fromkeys(["flavor", "group", "aggregate", "project_id", "hints", "count"])
    assert simulation.begin_move("u1", nulls)["host"] == "right"
    simulation.revert_move("u1")
    assert simulation.begin_move("u1", {"hints": {"odd": 1}})["host"] == "right"
    simulation.revert_move("u1")
    assert simulation.begin_move("u1", {"hints": {"different_host": None}})["host"] == "foe"
    simulation.revert_move("u1")
    simulation.delete_aggregate("pool")
    assert simulation.begin_move("u1")["host"] == "outside"


def test_the_destination_can_be_swapped_for_an_alternate(simulation):
    source = simulation.list_claims()[0]["claim_id"]
    first = simulation.begin_move("u1")
    with pytest.raises(errors.Conflict, match="that claim is its source"):
        simulation.claim_alternate("u1", "c", source)
    second = simulation.claim_alternate("u1", "c", first["claim_id"])
    simulation.advance(10**6)
    assert held(simulation) == [("a", "source"), ("c", "destination")]
    assert simulation.confirm_move("u1", second["claim_id"])["host"] == "c"


def test_a_move_onto_a_failed_device_cannot_be_confirmed(simulation):
    simulation.begin_move("u1")
    simulation.update_capabilities(host("b", gpus=1, fault="on fire"))
    with pytest.raises(errors.Conflict, match="on fire"):
        simulation.confirm_move("u1")
    assert simulation.revert_move("u1")["host"] == "a"


def test_a_tenant_moves_its_own_instances_only(connect, sqlite_ledger):
    operator = connect(sqlite_ledger, context={"project_id": "ops", "roles": ["admin"]})
    tenant = connect(sqlite_ledger, context=TENANT)
    operator.apply({"hosts": in_order("abc")})
    select(operator, "theirs", project_id="web")
    select(tenant, "ours")
    operator.begin_move("theirs")
    for call in (tenant.begin_move, tenant.confirm_move, tenant.revert_move):
        with pytest.raises(errors.NotFound):
            call("theirs")
    with pytest.raises(errors.InvalidRequest, match="a move cannot change it"):
        operator.begin_move("ours", {"project_id": "web"})
    tenant.begin_move("ours")
    assert [claim["project_id"] for claim in operator.list_claims()].count("web") == 2
    assert [claim["state"] for claim in tenant.list_claims()] == ["active", "pending"]


def test_members_of_one_projects_group_keep_apart():
    simulation = Simulation({"hosts": in_order("abc")})
    assert hosts_of(simulation.select_destinations(ask("u1", "u2", group=APART))) == ["a", "b"]
    assert select(simulation, group=APART, project_id="other")["host"] == "a"
    select(simulation, "loose", force_hosts=["c"])
    refusal(simulation, ask(group=APART | {"members": ["loose"]}))
    simulation.release("u1")
    assert select(simulation, group=APART)["host"] == "a"


@pytest.fixture
def rivals(ledger, connect):
    ours, theirs = connect(ledger), connect(ledger)
    stack = {"filters": [f"{plugins.MODULE}.Interrupted"], "weighers": ["RAMWeigher"]}
    ours.apply({"hosts": in_order("abc", gpus=1), "stacks": {"default": stack}})
    start(ours, "u1", gpus=1)
    return ours, theirs


def test_races_with_a_move_are_settled_in_the_ledger(rivals, connect, ledger):
    ours, theirs = rivals
    plugins.interruptions.append(lambda: theirs.begin_move("u1", {"force_hosts": ["c"]}))
    with pytest.raises(errors.Conflict, match="another move"):
        ours.begin_move("u1")
    assert held(connect(ledger)) == [("a", "source"), ("c", "destination")]
    ours.revert_move("u1")

    plugins.interruptions.append(lambda: theirs.release("u1"))
    with pytest.raises(errors.Conflict, match="released or moved meanwhile"):
        ours.begin_move("u1")
    assert held(ours) == []

    plugins.interruptions.append(lambda: select(theirs, group=APART))
    assert select(ours, group=APART)["host"] == "b"
