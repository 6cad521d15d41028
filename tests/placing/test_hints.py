"""Hints: which there are, what becomes of them, and who may use them."""

import pytest

from scheduler import Simulation, errors
from tests.support.plugins import MODULE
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
)

FLOOR = f"{MODULE}.FloorWeigher"
FLEET = {
    "hosts": [
        host("big", capabilities={"floor": 1}),
        host("small", ram=2048, capabilities={"floor": 2}),
        host("net", gpus=1),
    ],
    "stacks": {
        "default": {"filters": ["SameHostFilter"], "weighers": {"RAMWeigher": 10, FLOOR: 1}},
        "net": {"filters": ["JsonFilter", "SameHostFilter"]},
        "pack": {"weighers": {"RAMWeigher": -1}},
    },
    "aggregates": {
        "net": governed("net", stack="net", accepts={"extra_specs": {"gpus": "*"}}),
        "upstairs": {"hosts": "small"},
    },
}


@pytest.fixture
def simulation():
    return Simulation(FLEET, plugin_modules=[MODULE])


def names(hints):
    return [hint["name"] for hint in hints if hint["plugin"] != "scheduler"]


def test_hints_are_listed_for_an_aggregate_a_label_a_request_or_everywhere(simulation):
    assert names(simulation.describe_hints("net")) == ["query", "same_host"]
    assert names(simulation.describe_hints("upstairs")) == ["floor", "same_host"]
    assert names(simulation.describe_hints(request=ask())) == ["floor", "same_host"]
    assert names(simulation.describe_hints(request=ask(hints={"stack": "pack"}))) == []
    everywhere = {hint["name"]: hint for hint in simulation.describe_hints()}
    assert names(simulation.describe_hints(request=ask(gpus=1))) == names(everywhere.values())
    assert everywhere["same_host"]["aggregates"] == ["default", "net"]
    assert everywhere["query"]["kind"] == "hard"
    assert everywhere["floor"] == {
        "name": "floor",
        "description": "Prefer this floor.",
        "schema": {"type": "integer", "minimum": 0},
        "plugin": FLOOR,
        "kind": "soft",
        "aggregates": ["default"],
    }
    with pytest.raises(errors.NotFound, match="did you mean 'net'"):
        simulation.describe_hints("nett")


def test_an_empty_fleet_has_the_built_in_stacks_hints():
    assert names(Simulation().describe_hints()) == ["different_host", "same_host"]


def test_the_reply_says_what_became_of_each_hint(simulation):
    select(simulation, "friend", force_hosts=["big"])
    request = ask("u1", hints={"same_host": "friend", "floor": 2, "query": "[]", "void": None})
    expected = {"same_host": "honored", "floor": "not honored", "query": "ignored"}
    assert simulation.explain(request)["hints"] == expected
    for _ in range(2):
        assert simulation.select_destinations(request)["hints"] == expected
    assert simulation.select_destinations(ask(hints={"floor": 1}))["hints"] == {"floor": "honored"}


def test_a_hint_that_one_instance_misses_is_not_honored():
    hosts = [host("up", vcpus=1, capabilities={"floor": 2}), host("down")]
    answer = stacked(hosts, weighers=[FLOOR]).select_destinations(ask(count=2, hints={"floor": 2}))
    assert (hosts_of(answer), answer["hints"]) == (["up", "down"], {"floor": "not honored"})


def test_strict_hints_refuse_a_hint_that_nothing_reads(simulation):
    request = ask(hints={"same_hots": "x"}, strict_hints=True)
    error = refusal(simulation, request, errors.HintNotHonored)
    assert "nothing reads the hint 'same_hots'; did you mean 'same_host'?" in str(error)
    assert simulation.why(error.request_id)["outcome"] == "refused"
    assert simulation.explain(request)["refusal"] in str(error)
    assert simulation.list_claims() == []


def test_strict_hints_go_on_to_an_aggregate_that_reads_them(simulation):
    simulation.update_aggregate("net", {"accepts": None})
    request = ask(hints={"query": "[]"})
    assert hosts_of(simulation.select_destinations(request)) == ["big"]
    assert hosts_of(simulation.select_destinations(request | {"strict_hints": True})) == ["net"]


def test_strict_hints_make_a_soft_hint_hard(simulation):
    selection = select(simulation, "u1", hints={"floor": 2}, strict_hints=True)
    assert (selection["host"], selection["alternates"]) == ("small", [])
    with pytest.raises(errors.HintNotHonored, match="missing the hint 'floor'"):
        simulation.claim_alternate("u1", "big")
    error = refusal(simulation, ask(hints={"floor": 3}, strict_hints=True), errors.HintNotHonored)
    assert "of 2 hosts, 2 missing the hint 'floor'" in str(error)
    refusal(simulation, ask(vcpus=999, hints={"floor": 2}, strict_hints=True), errors.NoValidHost)


@pytest.mark.parametrize(
    ("hints", "cause"),
    [
        ({"floor": -1}, "floor: -1 is less than the minimum of 0"),
        ({"floor": "top"}, "floor: 'top' is not of type 'integer'"),
        ({"same_host": ["a", ["b"]]}, r"same_host\[1\]: \['b'\] is not of type"),
        ({"stack": "pak"}, "stack: no stack is named 'pak'; did you mean 'pack'"),
        ({"stack": ["pack"]}, "stack: .* is not of type 'string'"),
        ({"filters": ["JsonFiltr"]}, "filters.JsonFiltr: .* did you mean 'JsonFilter'"),
        ({"filters": {"a": 1}}, "filters: "),
        ({"filters": ["subprocess.Popen"]}, "filters.subprocess.Popen: .* does not list"),
    ],
)
def test_values_are_checked(simulation, hints, cause):
    with pytest.raises(errors.InvalidRequest, match=rf"^request\.hints\.{cause}"):
        select(simulation, hints=hints)


def test_a_value_given_as_text_reaches_its_plugin_in_the_schemas_type(simulation):
    assert select(simulation, hints={"floor": "2"}, strict_hints=True)["host"] == "small"


def test_an_administrator_names_a_stack_or_filters_for_one_request(simulation):
    answer = simulation.select_destinations(ask("u1", hints={"stack": "pack"}, strict_hints=True))
    assert (hosts_of(answer), answer["hints"]) == (["small"], {"stack": "honored"})
    assert simulation.why("u1")["stack"] == "pack"
    assert select(simulation)["host"] == "big"

    capped = {"name": "NumericCapabilityFilter", "capability": "floor", "min": 2}
    assert passing(simulation, ask(hints={"filters": [capped]})) == ["small"]
    assert passing(simulation, ask(hints={"filters": [], "same_host": "x"})) == ["big", "small"]
    query = {"filters": "ComputeFilter,JsonFilter", "query": ["=", "$floor", 1]}
    assert passing(simulation, ask(hints=query)) == ["big"]
    assert passing(simulation, ask(hints={"same_host": "x"})) == []


def test_naming_a_stack_gets_round_no_route_and_no_condition(simulation):
    simulation.disable_host("small", "repair")
    assert passing(simulation, ask(hints={"stack": "net", "filters": []})) == ["big"]


def test_a_tenant_neither_sees_nor_uses_the_administrators_hints(connect, sqlite_ledger):
    connect(sqlite_ledger).apply(FLEET)
    tenant = connect(sqlite_ledger, context=TENANT)
    assert [hint["name"] for hint in tenant.describe_hints("default")] == ["floor", "same_host"]
    select(tenant, "u1")
    for hints in ({"stack": "pack"}, {"filters": []}):
        with pytest.raises(errors.Forbidden, match=r"the hint '\w+' is not allowed"):
            select(tenant, hints=hints)
        with pytest.raises(errors.Forbidden):
            tenant.begin_move("u1", {"hints": hints})


@pytest.mark.parametrize(
    ("hint", "cause"),
    [
        ({"name": "x"}, "description: is required"),
        (
            {"name": "x", "description": "", "schema": {"type": "text"}},
            "schema: 'text' is not valid",
        ),
        ({"name": "stack", "description": ""}, "the name 'stack' is reserved"),
        ({"name": "x", "description": "", "kind": "soft"}, r"must define honors\(\)"),
    ],
)
def test_a_plugins_hints_are_checked_with_its_stack(hint, cause):
    with pytest.raises(errors.InvalidPolicy, match=cause):
        stacked([], filters=[{"name": f"{MODULE}.Declaring", "hint": hint}])


def test_a_tenant_cannot_take_an_administrators_override_to_other_hosts(connect, sqlite_ledger):
    operator, tenant = connect(sqlite_ledger), connect(sqlite_ledger, context=TENANT)
    none = {"max_instances_per_host": 0}
    operator.apply(
        {
            "hosts": [host("open"), host("bank", capabilities={"floor": 9})],
            "stacks": {"default": {"filters": [{"name": "NumInstancesFilter", **none}]}},
        }
    )
    low = {"name": "NumericCapabilityFilter", "capability": "floor", "max": 1, "if_missing": "pass"}
    select(operator, "u1", project_id="ml", hints={"filters": [low]})
    operator.apply({"hosts": [host("bank")]})
    with pytest.raises(errors.NoValidHost, match="at max_instances_per_host"):
        tenant.claim_alternate("u1", "bank")
    assert operator.claim_alternate("u1", "bank")["host"] == "bank"
