"""Server groups at every level of the topology, and the hint for being near."""

from collections import Counter

import pytest

from scheduler import Simulation, errors
from scheduler._engine.fitting import budget
from tests.support.shapes import (
    TENANT,
    ask,
    governed,
    host,
    hosts_of,
    passing,
    refusal,
    select,
    stacked,
    start,
)


def racked(*names, **details):
    """Hosts such as `a1`, which is in rack `a`. The default stack prefers them in this order."""
    return [
        host(name, ram=10**6 - 10**4 * rank, topology={"rack": name[0]}, **details)
        for rank, name in enumerate(names)
    ]


def cloud_of(*names, **details):
    return Simulation({"hosts": racked(*names, **details)})


def group(policy, level="rack", **rest):
    return {"name": "g", "policy": policy, "level": level, **rest}


def place(simulation, **details):
    return hosts_of(simulation.select_destinations(ask(**details)))


def test_anti_affinity_gives_each_member_a_rack():
    simulation, apart = cloud_of("a1", "a2", "b1", "b2"), group("anti-affinity")
    assert place(simulation, count=2, group=apart) == ["a1", "b1"]
    message = str(refusal(simulation, ask(group=apart)))
    assert "4 in a rack with a member of the anti-affinity group 'g'" in message
    assert place(simulation, group=apart, project_id="another") == ["a1"]


@pytest.mark.parametrize(("level", "domain"), [("rack", 1), ("host", 2)])
def test_max_per_domain(level, domain):
    simulation = cloud_of("a1", "b1")
    rule = group("anti-affinity", level, max_per_domain=2)
    hosts = place(simulation, count=3, group=rule) + place(simulation, group=rule)
    assert set(Counter(name[:domain] for name in hosts).values()) == {2}
    assert "with 2 members" in str(refusal(simulation, ask(group=rule)))


def test_affinity_follows_the_first_member_until_the_last_has_gone():
    simulation, together = cloud_of("a1", "b1", "b2"), {"name": "g", "policy": "same-rack"}
    select(simulation, "first", group=together, force_hosts=["b2"])
    assert passing(simulation, ask(group=together)) == ["b1", "b2"]
    simulation.release("first")
    assert passing(simulation, ask(group=together)) == ["a1", "b1", "b2"]


@pytest.mark.parametrize("policy", ["affinity", "soft-affinity"])
def test_a_request_picks_a_rack_that_holds_all_of_it(policy):
    simulation = cloud_of("a1", "a2", "b1", "c1", "c2", "c3", gpus=2)
    assert sorted(place(simulation, count=3, gpus=2, group=group(policy))) == ["c1", "c2", "c3"]


def test_the_look_ahead_goes_on_when_a_rack_has_the_totals_but_not_the_room():
    hosts = racked("a1", "b1", "b2")
    simulation = stacked(
        hosts,
        filters=[{"name": "NumInstancesFilter", "max_instances_per_host": 1}],
        weighers=["RAMWeigher"],
    )
    assert place(simulation, count=2, group=group("affinity")) == ["b1", "b2"]


def test_members_of_different_flavors_share_a_rack_or_a_host():
    hosts = [*racked("a1", "a2", vcpus=6), *racked("b1", vcpus=12)]
    sizes = [{"flavor": {"vcpus": vcpus}} for vcpus in (3, 5, 4)]
    for level in ("rack", "host"):
        request = {"instances": sizes, "group": group("affinity", level)}
        assert hosts_of(Simulation({"hosts": hosts}).select_destinations(request)) == ["b1"] * 3


def test_a_refusal_says_how_many_the_best_rack_holds():
    simulation = cloud_of("a1", "b1", "b2", gpus=1)
    request = ask(count=3, gpus=1, group=group("affinity"))
    message = str(refusal(simulation, request))
    assert "no rack holds all of group 'g'; in the best, 2 of 3 instances fit" in message
    assert simulation.list_claims() == []
    explanation = simulation.explain(request)
    assert (explanation["fits"], explanation["nearest_miss"]["relax"]) == ({"default": 2}, "group")


def test_soft_policies_outrank_scores_and_never_refuse():
    spread = place(cloud_of("a1", "a2", "b1"), count=5, group=group("soft-anti-affinity"))
    assert [name[0] for name in spread] == ["a", "b", "a", "b", "a"]
    simulation, near = cloud_of("a1", "b1", "b2", gpus=1), group("soft-affinity")
    select(simulation, group=near, force_hosts=["b2"])
    assert place(simulation, count=3, gpus=1, group=near) == ["b1", "b2", "a1"]


def test_a_rack_is_known_by_its_room_but_a_level_outside_the_hierarchy_by_its_name():
    hosts = [host(room, topology={"room": room, "rack": "r1", "feed": "f1"}) for room in "ab"]
    for level, fits in (("rack", 2), ("feed", 1)):
        request = ask(count=2, group=group("anti-affinity", level))
        assert Simulation({"hosts": hosts}).explain(request)["fits"] == {"default": fits}
    nested = Simulation({"hosts": hosts}, topology_levels=["room", "feed"])
    assert nested.explain(request)["fits"] == {"default": 2}


@pytest.mark.parametrize("policy", ["affinity", "anti-affinity"])
def test_a_host_in_no_rack_cannot_keep_a_promise_about_racks(policy):
    simulation = Simulation({"hosts": [host("unplaced")]})
    assert "1 in no rack" in str(refusal(simulation, ask(count=2, group=group(policy))))
    assert place(simulation, group=group(f"soft-{policy}")) == ["unplaced"]


def test_a_group_spans_aggregates_and_counts_members_placed_some_other_way():
    hosts = racked("a1", "a2", "b1", "c1")
    hosts[2]["instances"] = ["theirs"]
    simulation = Simulation({"hosts": hosts, "aggregates": {"own": governed("a1")}})
    apart = group("anti-affinity", members=["theirs"])
    assert place(simulation, aggregate="own", group=apart) == ["a1"]
    assert passing(simulation, ask(group=apart)) == ["c1"]


@pytest.mark.parametrize(("at_home", "apart"), [(None, "b1"), (["db"], "b1"), ([], "c1")])
def test_a_leftover_on_another_host_counts_only_if_the_claims_host_denies_it(at_home, apart):
    simulation = cloud_of("a1", "b1", "c1")
    select(simulation, "db", force_hosts=["a1"])
    for name, listed in ("a1", at_home), ("b1", ["db"]):
        simulation.update_capabilities(racked(name)[0] | {"instances": listed})
    assert passing(simulation, ask(group=group("anti-affinity", members=["db"])))[0] == apart
    if at_home != []:
        assert passing(simulation, ask(group=group("affinity", members=["db"]))) == ["a1"]


def test_a_newcomer_cannot_change_the_rule():
    simulation = cloud_of("a1", "a2")
    select(simulation, group=group("anti-affinity"))
    error = refusal(simulation, ask(group=group("anti-affinity", "host")), errors.Conflict)
    assert "has members under anti-affinity at rack, not anti-affinity at host" in str(error)


def test_nor_can_it_keep_the_rule_that_a_lone_member_is_moving_away_from():
    simulation, soft = cloud_of("a1", "b1"), group("soft-anti-affinity")
    start(simulation, "u1", group=soft)
    simulation.begin_move("u1", {"group": group("anti-affinity")})
    refusal(simulation, ask(group=soft), errors.Conflict)


def test_members_placed_some_other_way_do_not_spread_an_affinity_group():
    hosts = [one | {"instances": [one["name"]]} for one in racked("a1", "b1", "b2", "c1", gpus=1)]
    simulation, together = Simulation({"hosts": hosts}), group("affinity", members=["a1", "b1"])
    assert place(simulation, count=2, gpus=1, group=together) == ["b1", "b2"]
    assert passing(simulation, ask(group=together)) == ["b1", "b2"]


def test_an_anti_affinity_member_is_offered_alternates_that_its_siblings_left_open():
    simulation = cloud_of("a1", "b1", "c1", "a2", "b2", "c2")
    answer = simulation.select_destinations(ask(count=3, group=group("anti-affinity")))
    offered = [[one["host"] for one in each["alternates"]] for each in answer["selections"]]
    assert offered == [["a2"], ["b2"], ["c2"]]


def test_a_misspelt_level_is_pointed_out():
    simulation, slip = cloud_of("a1"), "no host has the level 'Rack'; did you mean 'rack'?"
    assert slip in str(refusal(simulation, ask(group=group("affinity", "Rack"))))
    soft = ask(group=group("soft-affinity", "Rack"))
    assert simulation.select_destinations(soft)["warnings"] == [slip]


def test_a_look_ahead_that_runs_out_of_budget_is_no_refusal(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 30)
    one_each = {"name": "NumInstancesFilter", "max_instances_per_host": 1}
    simulation = stacked(racked(*"abcdef"), filters=[one_each])
    request = ask(count=2, group=group("affinity"))
    assert "not known whether this fits" in str(refusal(simulation, request, errors.InvalidRequest))


def test_a_rack_of_occupied_metal_is_explained():
    simulation = stacked(racked("a1", "a2"), driver="baremetal")
    place(simulation, count=2)
    explanation = simulation.explain(ask(count=2, group=group("affinity")))
    assert explanation["nearest_miss"]["relax"] == "capacity: whole node"


def test_moves_and_alternates_keep_the_rule():
    simulation, together = cloud_of("a1", "b1", "a2"), group("affinity")
    start(simulation, "u1", group=together)
    assert simulation.begin_move("u1")["host"] == "b1"
    assert "until its member's move ends" in str(refusal(simulation, ask(group=together)))
    simulation.revert_move("u1")
    start(simulation, "u2", group=together)
    with pytest.raises(errors.NoValidHost, match="outside the rack of the affinity group"):
        simulation.claim_alternate("u2", "b1")
    assert simulation.begin_move("u1")["host"] == "a2"


def test_a_moving_member_blocks_both_its_racks_but_counts_once_in_one():
    simulation, apart = cloud_of("a1", "b1", "c1"), group("anti-affinity")
    start(simulation, "u1", group=apart)
    simulation.begin_move("u1")
    assert passing(simulation, ask(group=apart)) == ["c1"]
    simulation, pairs = cloud_of("a1", "a2"), group("anti-affinity", max_per_domain=2)
    start(simulation, "u1", group=pairs)
    simulation.begin_move("u1")
    assert passing(simulation, ask(group=pairs)) == ["a1", "a2"]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (group("affinity", max_per_domain=2), "max_per_domain: is for anti-affinity"),
        (group("anti-affinity", max_per_domain=0), "max_per_domain: must be greater than or equal"),
        (group("same-rack", "room"), "same-rack is affinity at rack"),
        (group("apart"), "policy: must be 'affinity'"),
    ],
)
def test_a_bad_group(rule, cause):
    assert cause in str(refusal(cloud_of("a1"), ask(group=rule), errors.InvalidRequest))


def in_two_zones():
    places = {
        "far": ("z2", "m1", "r1"),
        "zone": ("z1", "m2", "r1"),
        "room": ("z1", "m1", "r2"),
        "rack": ("z1", "m1", "r1"),
        "same": ("z1", "m1", "r1"),
    }
    return [
        host(name, ram=10**6 >> rank, topology=dict(zip(("zone", "room", "rack"), at, strict=True)))
        for rank, (name, at) in enumerate(places.items())
    ]


@pytest.mark.parametrize("hint", [{"near": "db"}, {"near": ["gone", "db"]}, {"near_group": "g"}])
def test_near_goes_by_the_closest_shared_level(hint):
    simulation = stacked(in_two_zones(), weighers=["RAMWeigher", "ProximityWeigher"])
    select(simulation, "db", group=group("soft-affinity"), force_hosts=["same"])
    ranked = simulation.explain(ask(hints=hint))["ranked"]
    assert [one["host"] for one in ranked] == ["same", "rack", "room", "zone", "far"]

    def outcome(name, **more):
        return set(simulation.explain(ask(hints=hint | more, force_hosts=[name]))["hints"].values())

    assert (outcome("rack"), outcome("room")) == ({"honored"}, {"not honored"})
    assert outcome("room", near_level="room") == {"honored"}
    assert passing(simulation, ask(hints=hint, strict_hints=True)) == ["rack", "same"]


def test_a_tenant_sees_the_hierarchy_without_host_names(connect, sqlite_ledger):
    hosts = [*in_two_zones()[2:], host("bare"), host("fed", topology={"feed": "f1"})]
    connect(sqlite_ledger).apply({"hosts": hosts})

    def domain(level, name, count, *children):
        return {"level": level, "name": name, "host_count": count, "children": list(children)}

    racks = domain("rack", "r1", 2), domain("rack", "r2", 1)
    assert connect(sqlite_ledger, context=TENANT).list_topology() == [
        domain("zone", "z1", 3, domain("room", "m1", 3, *racks)),
        domain("feed", "f1", 1),
    ]
