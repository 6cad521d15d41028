"""Fleet files, and the routes that they make."""

import itertools

import pytest

from scheduler import Simulation, errors
from tests.support import plugins
from tests.support.shapes import ask, governed, host, passing, select


def fleet(names, **aggregates):
    return Simulation({"hosts": [host(name, gpus=1) for name in names], "aggregates": aggregates})


def test_each_aggregate_uses_its_own_stack_on_a_shared_hosts_one_capacity():
    stacks = {"pack": {"weighers": {"RAMWeigher": -1}}, "spread": {"weighers": {"RAMWeigher": 1}}}
    simulation = Simulation(
        {
            "hosts": [host("small", gpus=1, ram=2048), host("big", gpus=1)],
            "stacks": stacks,
            "aggregates": {name: governed("*", stack=name) for name in stacks},
        }
    )
    assert select(simulation, aggregate="spread")["host"] == "big"
    assert select(simulation, aggregate="pack", gpus=1)["host"] == "small"
    assert passing(simulation, ask(aggregate="spread", gpus=1)) == ["big"]


def test_a_request_walks_accepting_aggregates_then_default_then_the_rest():
    simulation = fleet(
        "abcde",
        rest=governed("a", priority=99),
        low={"hosts": ["c"], "accepts": {}},
        tied={"hosts": ["d"], "accepts": {"projects": ["m*"]}},
        high={"hosts": ["e"], "accepts": {"extra_specs": {"gpus": "*"}}, "priority": 1},
    )
    order = [select(simulation, gpus=1, project_id="ml")["aggregate"] for _ in range(5)]
    assert order == ["high", "low", "tied", "default", "rest"]
    with pytest.raises(errors.NoValidHost, match=r"'high': of 1 host, .*; aggregate 'rest': "):
        select(simulation, gpus=1, project_id="ml")


@pytest.mark.parametrize("named", [None, "ml", "label"])
def test_nobody_gets_round_accepts_by_what_they_name(named):
    simulation = fleet("a", ml={"hosts": "a", "accepts": {"projects": "ml"}}, label={"hosts": "a"})
    with pytest.raises(errors.NoValidHost, match=r"accepts? project 'web'"):
        select(simulation, aggregate=named, project_id="web", force_hosts=["a"])
    assert select(simulation, aggregate=named, project_id="ml")["aggregate"] == "ml"


def test_a_label_narrows_the_usual_route():
    simulation = fleet("abc", ssd={"hosts": ["b"]})
    assert simulation.get_host("b")["aggregates"] == ["default", "ssd"]
    selection = select(simulation, aggregate="ssd")
    assert (selection["host"], selection["aggregate"], selection["alternates"]) == (
        "b",
        "default",
        [],
    )


def test_a_named_aggregate_has_no_fallback():
    with pytest.raises(errors.NoValidHost, match="'empty': it has no hosts"):
        select(fleet("a", empty=governed("gpu-*")), aggregate="empty")


def test_a_host_that_reports_later_joins_by_pattern():
    simulation = fleet("", gpu=governed("gpu-*"))
    simulation.update_capabilities(host("gpu-9"))
    assert select(simulation)["aggregate"] == "gpu"


def test_the_version_rises_only_when_something_changes():
    simulation = Simulation()
    file = {"hosts": [host("a")], "flavors": {"m1": {"vcpus": 1}}, "stacks": {"s": {}}}
    versions = [simulation.apply(one)["version"] for one in (file, file, {"hosts": [host("b")]})]
    assert versions == [1, 1, 2]


def test_prune_removes_other_entries_but_keeps_hosts_and_what_is_disabled():
    simulation = fleet("ab", old=governed("a"))
    simulation.apply({"flavors": {"m1": {}}, "disabled": {"b": "repair"}})
    simulation.apply({"aggregates": {"new": governed("*")}}, prune=True)
    assert simulation.get_host("a")["aggregates"] == ["new"]
    assert passing(simulation, ask()) == ["a"]
    with pytest.raises(errors.InvalidRequest, match="no flavor is named 'm1'"):
        simulation.explain({"flavor": "m1"})


def test_false_enables_a_host_again():
    simulation = Simulation({"hosts": [host("a")], "disabled": {"a": "repair"}})
    assert passing(simulation, ask()) == []
    simulation.apply({"disabled": {"a": False}})
    assert passing(simulation, ask()) == ["a"]


def test_apply_warns_of_what_may_be_a_slip():
    simulation = fleet(["gpu01"], ml={"hosts": ["gpu01"], "accepts": {"projects": ["ml"]}})
    slip = governed("GPU01", "zz*", "gpu9*", metadata={"ram_weight_multiplier": "heavy"})
    assert simulation.apply({"aggregates": {"ml": slip}})["warnings"] == [
        "aggregates.ml.hosts: not known yet: GPU01, zz*, gpu9*; did you mean 'gpu01'?",
        "aggregates.ml.metadata.ram_weight_multiplier: 'heavy' is not a usable number, "
        "so no aggregate sets that for its hosts",
        "more projects can now reach gpu01",
    ]
    narrower = {"hosts": ["gpu01"], "accepts": {"projects": ["ml"]}}
    assert simulation.apply({"aggregates": {"ml": narrower}})["warnings"] == []


def test_a_forced_request_is_refused_for_what_stands_in_the_way_of_those_hosts():
    simulation = fleet("ab", gpu={"hosts": "a", "accepts": {"extra_specs": {"gpus": "*"}}})
    assert [simulation.explain(ask(force_hosts=[name]))["refusal"] for name in "az"] == [
        "aggregate 'gpu' does not accept a flavor without gpus",
        "no host of force_hosts is known yet",
    ]


def test_a_request_that_the_policy_keeps_outrunning_gives_up(connect, sqlite_ledger, monkeypatch):
    ours, theirs = connect(sqlite_ledger), connect(sqlite_ledger)
    stack = {"filters": [f"{plugins.MODULE}.Interrupted"]}
    ours.apply({"hosts": [host("h")], "stacks": {"default": stack}})
    sizes = itertools.count(1)

    def edit(*_):
        return bool(theirs.apply({"flavors": {"f": {"vcpus": next(sizes)}}}))

    monkeypatch.setattr(plugins.Interrupted, "host_passes", edit)
    with pytest.raises(errors.Unavailable, match="the policy changed 20 times"):
        select(ours)
    assert ours.list_claims() == []
