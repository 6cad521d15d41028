import pytest

from scheduler import Simulation, errors
from tests.support.shapes import ask, free, governed, host, in_order, select, start


@pytest.fixture
def simulation():
    return Simulation({"hosts": in_order("abc", gpus=1)})


def states(client):
    return {claim["instance_uuid"]: claim["state"] for claim in client.list_claims()}


def test_an_unconfirmed_claim_expires_and_a_confirmed_one_never_does(simulation):
    abandoned = select(simulation, "abandoned", gpus=1)
    start(simulation, "running", gpus=1)
    simulation.advance(299)
    assert states(simulation) == {"abandoned": "pending", "running": "active"}
    simulation.advance(1)
    with pytest.raises(errors.NotFound, match="has ended"):
        simulation.confirm("abandoned", abandoned["claim_id"])
    assert free(simulation, abandoned["host"]) == 1
    simulation.advance(10**9)
    assert states(simulation) == {"running": "active"}


def test_a_repeated_call_returns_the_one_claim(simulation):
    request = ask("u1", "u2", gpus=1, specs={"unread": "x"}, hints={"odd": 1})
    first = simulation.select_destinations(request)
    simulation.confirm("u1")
    assert simulation.select_destinations(request) == first
    assert len(simulation.list_claims()) == 2


def test_a_release_counts_while_the_host_is_down():
    simulation = Simulation()
    simulation.update_capabilities(host("h", gpus=1))
    start(simulation, "u1", gpus=1)
    simulation.update_capabilities(host("h", gpus=1, used={"PGPU": 1}, instances=["u1"]))
    simulation.advance(1000)
    assert (simulation.get_host("h")["up"], states(simulation)) == (False, {"u1": "active"})
    simulation.release("u1")
    assert (simulation.list_claims(), free(simulation, "h")) == ([], 1)


def test_a_late_call_never_touches_a_newer_claim(simulation):
    old = select(simulation, "u1", gpus=1)["claim_id"]
    assert simulation.release("u1", old)["released"]
    select(simulation, "u1", gpus=1)
    assert not simulation.release("u1", old)["released"]
    with pytest.raises(errors.NotFound):
        simulation.confirm("u1", old)
    with pytest.raises(errors.NotFound):
        simulation.claim_alternate("u1", "b", old)
    assert states(simulation) == {"u1": "pending"}


def test_a_different_request_for_a_claimed_instance_is_a_conflict(simulation):
    select(simulation, "u1", gpus=1)
    with pytest.raises(errors.Conflict, match="u1"):
        simulation.select_destinations(ask("u2", "u1", gpus=1, vcpus=2))
    assert states(simulation) == {"u1": "pending"}


def test_a_repeat_places_only_the_instances_that_lost_their_claim(simulation):
    kept, _ = simulation.select_destinations(ask("u1", "u2", gpus=1))["selections"]
    simulation.release("u2")
    again = simulation.select_destinations(ask("u1", "u2", gpus=1))["selections"]
    assert again[0] == kept
    assert states(simulation) == {"u1": "pending", "u2": "pending"}


def test_a_repeat_is_still_one_after_its_flavor_was_redefined_or_pruned(simulation):
    request = {"flavor": "m1", "instances": [{"uuid": "u1"}]}
    simulation.apply({"flavors": {"m1": {"vcpus": 1}}})
    first = simulation.select_destinations(request)
    for flavors in ({"m1": {"vcpus": 2}}, {}):
        simulation.apply({"flavors": flavors}, prune=True)
        assert simulation.select_destinations(request) == first


def test_a_node_confirms_a_claim_by_listing_its_instance(simulation):
    simulation.select_destinations(ask("here", "elsewhere", gpus=1))
    simulation.update_capabilities(host("a", gpus=1, instances=["here", "elsewhere"]))
    assert states(simulation) == {"here": "active", "elsewhere": "pending"}


@pytest.mark.parametrize(
    ("now", "cause"),
    [
        (host("a", gpus=1, fault="on fire"), "a has failed: on fire"),
        (host("a"), "no longer reports"),
        (host("a", children=[host("new", gpus=1, fault="dead")]), "a/new has failed: dead"),
    ],
)
def test_a_claim_on_a_failed_device_cannot_be_confirmed(simulation, now, cause):
    select(simulation, "u1", gpus=1)
    simulation.update_capabilities(now)
    with pytest.raises(errors.Conflict, match=cause):
        simulation.confirm("u1")


def test_an_alternate_replaces_the_claim_and_is_safe_to_repeat(simulation):
    first = start(simulation, "u1", gpus=1)
    second = simulation.claim_alternate("u1", "b", first["claim_id"])
    assert (second["host"], second["alternates"]) == ("b", [{"host": "c"}])
    assert simulation.claim_alternate("u1", "b", first["claim_id"]) == second
    simulation.release("u1", first["claim_id"])
    assert states(simulation) == {"u1": "pending"}
    assert [free(simulation, name) for name in "abc"] == [1, 0, 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hosts": [host("b", gpus=1, used={"PGPU": 1})]}, "short of PGPU"),
        ({"hosts": [host("b", gpus=1, instances=["rival"])]}, "DifferentHostFilter"),
        ({"disabled": {"b": "repair"}}, "disabled"),
        ({"aggregates": {"theirs": governed("b")}}, "not in aggregate 'default'"),
    ],
)
def test_an_alternate_is_rechecked_and_a_refusal_leaves_the_claim(simulation, change, cause):
    start(simulation, "u1", gpus=1, hints={"different_host": "rival"})
    before = simulation.list_claims()
    simulation.apply(change)
    with pytest.raises(errors.NoValidHost, match=cause):
        simulation.claim_alternate("u1", "b")
    assert simulation.list_claims() == before


def test_claims_are_listed_by_host(simulation):
    simulation.select_destinations(ask("u1", "u2", gpus=1))
    assert [claim["instance_uuid"] for claim in simulation.list_claims("b")] == ["u2"]
    with pytest.raises(errors.NotFound, match="no host is named 'B'; did you mean 'b'"):
        simulation.list_claims("B")


def test_a_tenant_acts_for_its_own_project_only(connect, sqlite_ledger):
    operator = connect(sqlite_ledger, context={"project_id": "ops", "roles": ["service"]})
    tenant = connect(sqlite_ledger, context={"project_id": "ml", "roles": ["member"]})
    operator.apply({"hosts": [host("a"), host("b")]})
    select(operator, "theirs", project_id="web")
    select(tenant, "ours")
    assert [(c["instance_uuid"], c["project_id"]) for c in tenant.list_claims()] == [("ours", "ml")]
    for forbidden in (
        lambda: select(tenant, project_id="web"),
        lambda: tenant.apply({}),
        lambda: tenant.explain(ask()),
        lambda: tenant.get_host("a"),
        lambda: select(connect(sqlite_ledger, context={"user": "nobody's"})),
    ):
        with pytest.raises(errors.Forbidden):
            forbidden()
    with pytest.raises(errors.NotFound, match="'theirs' has no claim"):
        tenant.claim_alternate("theirs", "b")
    assert not tenant.release("theirs")["released"]
    with pytest.raises(errors.NotFound, match=r"^no host is named 'A'$"):
        tenant.list_claims("A")
    assert states(operator) == {"ours": "pending", "theirs": "pending"}
