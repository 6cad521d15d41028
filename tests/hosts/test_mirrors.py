"""The calls by which a gateway copies hosts that another system owns."""

import pytest

from scheduler import Simulation, errors
from tests.support import plugins

ASK = {"mirrored": True, "query": "resources=VCPU:1"}


def reading(name, vcpus=8, **consumers):
    return {
        "report": {"name": name, "inventory": {"VCPU": vcpus}},
        "consumers": [{"id": k, "allocations": {name: {"VCPU": n}}} for k, n in consumers.items()],
    }


def submit(client, *hosts, state=None):
    state = state or client.get_mirror_state()
    known = [h | {"known_claims": state["claims"].get(h["report"]["name"], [])} for h in hosts]
    return client.mirror_hosts(known, state["revision"])["stale"]


def place(client, uuid="vm", **more):
    request = ASK | {"instances": [{"uuid": uuid}]} | more
    return client.select_destinations(request)["selections"][0]


def homes(client):
    return {claim["instance_uuid"]: claim["host"] for claim in client.list_claims()}


@pytest.fixture
def client():
    fleet = {
        "stacks": {"default": {"filters": ["DifferentHostFilter"], "weighers": {"CPUWeigher": 1}}}
    }
    simulation = Simulation(fleet, plugin_modules=[plugins.MODULE])
    submit(simulation, reading("a", 8), reading("b", 6), reading("c", 4))
    return simulation


def test_a_reading_cannot_end_a_claim_that_was_confirmed_after_it_began(client):
    place(client)
    state = client.get_mirror_state()
    client.confirm("vm")
    submit(client, reading("a"), state=state)
    assert homes(client) == {"vm": "a"}
    submit(client, reading("a"))
    assert homes(client) == {}


def test_a_reading_cannot_replace_one_that_came_in_between(client):
    state = client.get_mirror_state()
    submit(client, reading("a", new=2))
    assert submit(client, reading("a", old=1), reading("b", other=1), state=state) == ["a"]
    assert homes(client) == {"new": "a", "other": "b"}


def test_a_reading_that_is_no_news_writes_nothing(client):
    submit(client, reading("a", vm=1))
    state = client.get_mirror_state()
    submit(client, reading("a", vm=1))
    assert client.get_mirror_state() == state


def test_an_instance_changes_hosts_in_one_call_whatever_their_order(client):
    submit(client, reading("b", vm=1))
    submit(client, reading("a", vm=1), reading("b"))
    assert homes(client) == {"vm": "a"}


def test_claims_never_exceed_capacity_and_the_rest_is_foreign(client):
    place(client, query="resources=VCPU:8")
    submit(client, reading("a", unasked=2))
    stock = client.get_host("a")["providers"]["a"]["VCPU"]
    assert (stock["claimed"], stock["foreign"], stock["free"]) == (8, 2, 0)


def test_another_callers_claim_stays_and_counts_too(client):
    place(client, mirrored=False)
    client.confirm("vm")
    submit(client, reading("a", theirs=2))
    assert homes(client) == {"vm": "a", "theirs": "a"}
    assert client.get_host("a")["free"] == {"VCPU": 5}


def test_a_mirrored_host_outlasts_silence_and_ignores_ratios(client):
    client.apply({"aggregates": {"all": {"hosts": ["*"], "metadata": {"cpu_allocation_ratio": 4}}}})
    client.advance(86_400)
    host = client.get_host("a")
    assert (host["up"], host["free"]) == (True, {"VCPU": 8})


def test_a_newcomer_reads_the_same_from_the_ledger(connect, ledger):
    first = connect(ledger)
    first.mirror_aggregates({"rack": {"hosts": ["a"], "stack": "gpu-packing"}})
    submit(first, reading("a", vm=3) | {"down": True, "disabled": "fan"})
    second = connect(ledger)
    assert second.get_host("a") == first.get_host("a")
    assert second.get_mirror_state() == first.get_mirror_state()
    assert second.get_host("a")["disabled"] == "fan"
    second.apply({}, prune=True)
    assert second.get_aggregate("rack")["members"] == ["a"]


def test_a_mirrored_instance_is_moved_only_by_its_owner_but_can_be_drained(client):
    submit(client, reading("a", vm=5))
    for move in (lambda: client.begin_move("vm"), lambda: client.claim_alternate("vm", "b")):
        with pytest.raises(errors.Conflict, match="is mirrored"):
            move()
    assert [row["fits_on"] for row in client.drain_host("a")["instances"]] == ["b"]


def test_offers_spell_out_the_claim_and_each_alternate(client):
    selection = place(client, query="resources_x=VCPU:5")
    assert selection["offers"] == [
        {"host": name, "allocations": {name: {"VCPU": 5}}, "mappings": {"_x": [name]}}
        for name in "ab"
    ]
    assert place(client, query="resources_x=VCPU:5") == selection


def test_no_alternate_is_offered_that_the_same_request_has_filled(client):
    request = ASK | {"query": "resources=VCPU:5", "count": 2}
    assert [len(s["offers"]) for s in client.select_destinations(request)["selections"]] == [1, 1]


@pytest.mark.parametrize(
    ("stack", "more"),
    [
        (None, {"group": {"name": "g", "policy": "anti-affinity"}}),
        (None, {"group": {"name": "g", "policy": "affinity"}}),
        (None, {"hints": {"different_host": "x"}}),
        ({"filters": ["NumInstancesFilter"]}, {}),
        ({"driver": "baremetal"}, {}),
    ],
)
def test_no_alternate_is_offered_under_a_rule_that_depends_on_claims(client, stack, more):
    if stack:
        client.apply({"stacks": {"default": stack}})
    selection = place(client, **more)
    assert (len(selection["offers"]), selection["alternates"]) == (1, [])


def test_no_alternate_is_offered_where_room_is_taken_here_alone(client):
    client.create_lease({"query": "resources=VCPU:1", "force_hosts": ["b"]}, "+1h", "1h")
    place(client, "theirs", mirrored=False, force_hosts=["c"])
    assert [offer["host"] for offer in place(client)["offers"]] == ["a"]


def test_a_whole_host_is_held_here_and_only_its_flavor_is_offered(client):
    client.apply({"stacks": {"default": {"driver": "baremetal"}}})
    selection = place(client)
    assert selection["allocations"] == {"c": {"VCPU": 4}}
    assert selection["offers"][0]["allocations"] == {"c": {"VCPU": 1}}
    submit(client, reading("c", 4, vm=1))
    (claim,) = client.list_claims()
    assert (claim["claim_id"], claim["state"]) == (selection["claim_id"], "active")


def test_no_edit_takes_hosts_or_metadata_from_a_mirrored_aggregate(client):
    client.mirror_aggregates({"kept": {"hosts": ["a"], "metadata": {"filter_tenant_id": "ml"}}})
    answer = client.apply({"aggregates": {"kept": {"hosts": ["b"], "stack": "gpu-packing"}}})
    assert "aggregates.kept.hosts: has no effect, since it is mirrored" in answer["warnings"]
    assert client.get_aggregate("kept")["stack"] == "gpu-packing"
    client.rollback_policy(0)
    kept = client.get_aggregate("kept")
    assert (kept["members"], kept["metadata"]) == (["a"], {"filter_tenant_id": "ml"})
    with pytest.raises(errors.InvalidPolicy, match="is mirrored"):
        client.delete_aggregate("kept")


def test_an_aggregate_that_goes_leaves_only_what_an_operator_gave_it(client):
    client.mirror_aggregates({name: {"hosts": ["a"]} for name in ("plain", "tuned")})
    client.update_aggregate("tuned", {"priority": 5})
    client.mirror_aggregates({})
    assert client.export()["aggregates"] == {"tuned": {"priority": 5}}


def test_a_name_that_is_taken_is_not_mirrored(client):
    answer = client.mirror_aggregates({"default": {"metadata": {"ssd": "true"}}})
    assert answer["warnings"] == ["aggregate 'default' is not mirrored: the name is taken"]
    assert client.get_host("a")["metadata"] == {}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: c.mirror_hosts([reading("a"), reading("a")], 0), "hosts: one is listed twice"),
        (lambda c: c.mirror_hosts([{"report": {}}], 0), r"hosts\[0\].report.name: is required"),
        (lambda c: c.create_lease(ASK, "now", "1h"), "request.mirrored"),
        (lambda c: place(c, lease="l"), "inside a lease"),
    ],
)
def test_bad_input_is_named(client, call, words):
    with pytest.raises(errors.InvalidRequest, match=words):
        call(client)


def test_a_client_may_act_as_a_user_with_no_more_than_a_users_rights(client):
    user = client.acting_as({"project_id": "ml", "roles": ["member"]})
    place(user)
    assert client.list_claims()[0]["project_id"] == "ml"
    with pytest.raises(errors.Forbidden):
        user.get_mirror_state()
