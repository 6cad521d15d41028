"""Fitting stays exact without permuting what is alike, and says so when its budget runs out."""

import pytest

from scheduler import errors
from scheduler._engine.fitting import budget, fitter
from tests.support.shapes import ask, governed, hosts_of, refusal
from tests.support.trees import (
    as_set,
    cards,
    fleet_of,
    gpu_host,
    gpus_by_node,
    hard_to_pack,
    node,
    one_gpu_groups,
    taken,
)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 100)


@pytest.mark.parametrize(("gpus", "fit"), [(1, 4), (2, 2), (3, 1)])
def test_every_card_has_a_flavors_trait_and_no_search_is_needed(gpus, fit, monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 0)
    host = gpu_host("h")
    for numa in host["children"]:
        for card in numa["children"][:2]:
            card["traits"] = ["CUSTOM_H100"]
    request = ask(gpus=gpus, vcpus=4, ram=8192, specs={"trait:CUSTOM_H100": "required"})
    simulation = fleet_of(host)
    assert f"{fit} of {fit + 1} instances fit" in str(
        refusal(simulation, request | {"count": fit + 1})
    )
    selections = simulation.select_destinations(request | {"count": fit})["selections"]
    given = {path[-4:] for one in selections for path in one["allocations"] if "gpu" in path}
    assert len(given) == gpus * fit and given <= {"gpu0", "gpu1", "gpu4", "gpu5"}


def test_a_failure_in_one_class_does_not_try_the_splits_of_another(small_budget):
    nodes = (
        node(f"n{n}", MEMORY_MB=4096, DISK_GB={"total": 10**4, "step_size": 10**3}) for n in (0, 1)
    )
    query = "resources_a=MEMORY_MB:2000&resources_b=MEMORY_MB:2000&resources_c=DISK_GB:12500"
    refusal(fleet_of(node("h", *nodes)), {"query": query + "&can_split=a,b,c"})


def test_six_eight_and_nine_of_eight_gpus(monkeypatch):
    # With no dead ends beyond the free ones, nothing can have been permuted.
    monkeypatch.setattr(budget, "STEPS", 0)
    simulation = fleet_of(*(gpu_host(f"h{n}") for n in range(1000)))
    assert gpus_by_node(taken(simulation, query=one_gpu_groups(6))) == [2, 4]
    assert gpus_by_node(taken(simulation, query=one_gpu_groups(8))) == [4, 4]
    assert "1000 short of PGPU (wanted 9" in str(refusal(simulation, {"query": one_gpu_groups(9)}))
    assert len(simulation.candidates(one_gpu_groups(8))) == 998


def test_identical_groups_are_not_permuted_over_providers_that_differ(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 1000)  # there are 5,040 orders, and 128 subsets
    simulation = fleet_of(node("h", *(node(f"p{n}", PGPU=n) for n in range(1, 8))))
    assert len(simulation.candidates(one_gpu_groups(7) + "&group_policy=isolate")) == 1


def test_identical_siblings_are_listed_without_being_searched(small_budget):
    simulation = fleet_of(node("h", *cards(64)))
    assert len(simulation.candidates(one_gpu_groups(64))) == 1
    assert len(simulation.candidates(one_gpu_groups(2))) == 64 * 63 / 2
    assert len(as_set(simulation.candidates(one_gpu_groups(32), limit=500))) == 500
    assert len(simulation.candidates("resources_g=PGPU:32&can_split=g&limit=7")) == 7


def test_identical_instances_are_fitted_together_when_one_by_one_fails():
    host = node("h", node("a", VCPU=8), node("b", VCPU={"total": 8, "max_unit": 4}))
    answer = fleet_of(host).select_destinations(ask(vcpus=8, ram=0, count=2))
    halves = {"h/a": {"VCPU": 4}, "h/b": {"VCPU": 4}}
    assert [one["allocations"] for one in answer["selections"]] == [halves, halves]


def test_many_instances_on_three_of_four_numa_nodes_fill_the_host(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 1000)
    request = ask(vcpus=3, ram=3072, count=42, specs={"hw:numa_nodes": 3})
    simulation = fleet_of(gpu_host("h", sockets=4))
    assert len(simulation.select_destinations(request)["selections"]) == 42
    assert simulation.get_host("h")["free"]["VCPU"] == 2


def test_many_instances_that_lack_a_second_numa_node_are_refused_without_a_search(small_budget):
    nodes = (node(f"n{vcpus}", VCPU=vcpus) for vcpus in (64, 30, 10))
    request = ask(vcpus=2, ram=0, count=41, specs={"hw:numa_nodes": 2})
    assert "40 of 41 instances fit" in str(refusal(fleet_of(node("h", *nodes)), request))


def test_a_search_past_its_budget_is_an_error_and_no_refusal(small_budget):
    host, query = hard_to_pack()
    simulation = fleet_of(host)
    for call in (
        lambda: simulation.select_destinations({"query": query}),
        lambda: simulation.candidates(query),
    ):
        with pytest.raises(errors.InvalidRequest, match="steps, so it is not known whether"):
            call()
    assert simulation.list_claims() == []


def test_a_host_that_is_too_hard_does_not_stop_an_easy_one(small_budget):
    host, query = hard_to_pack()
    stack = {"weighers": {"CPUWeigher": -1}}
    simulation = fleet_of(host, node("easy", VCPU=1000), stacks={"default": stack})
    assert hosts_of(simulation.select_destinations({"query": query})) == ["easy"]


def test_a_way_that_was_hard_to_find_outlasts_the_search_for_alternates(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 100)
    monkeypatch.setattr(budget, "FREE_NEEDS", 0)
    monkeypatch.setattr(fitter, "_ANSWERS_KEPT", 1)
    host, query = hard_to_pack()
    stacks = {"default": {"weighers": ["CPUWeigher"]}}
    simulation = fleet_of(host, node("easy", VCPU=1000), stacks=stacks)
    assert taken(simulation, query=query) == {"easy": {"VCPU": 372}}


def test_nor_does_it_end_the_walk_and_explain_shows_it(small_budget):
    host, query = hard_to_pack()
    simulation = fleet_of(host, node("easy", VCPU=1000), aggregates={"later": governed("easy")})
    assert hosts_of(simulation.select_destinations({"query": query})) == ["easy"]
    explanation = simulation.explain({"query": query, "aggregate": "default"})
    assert explanation["rejected"]["hard"]["why"] == "left undecided"
    assert "it is not known whether this fits" in explanation["refusal"]


def test_a_small_request_cannot_ask_for_endless_work():
    simulation = fleet_of(gpu_host("h"))
    slices = "resources_a=MEMORY_MB:512&can_split=a,b&same_subtree=a&resources_b=MEMORY_MB:512&"
    for request, cause in (
        ({"query": slices + "same_subtree=b,!a"}, "names more than 16384 parts"),
        ({"query": slices, "count": 10_000}, "more than 100,000 parts"),
    ):
        assert cause in str(refusal(simulation, request, errors.InvalidRequest))


def test_many_slices_fit_or_are_refused_without_a_search(monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 2000)
    nodes = (node(f"n{n}", VCPU=40 + n, MEMORY_MB=1024 * (47 - n)) for n in range(8))
    simulation = fleet_of(node("h", *nodes))

    def slices(count):
        return {
            "query": f"resources_c=VCPU:{count},MEMORY_MB:{1024 * count}&can_split=c&same_subtree=c"
        }

    assert "room for only 332 of 333 parts" in str(refusal(simulation, slices(333)))
    assert all(a["MEMORY_MB"] == 1024 * a["VCPU"] for a in taken(simulation, slices(332)).values())


def test_a_request_has_one_budget_for_its_whole_route(small_budget, monkeypatch):
    host, query = hard_to_pack()
    draws, draw = [], budget.Budget._draw
    monkeypatch.setattr(budget.Budget, "_draw", lambda *given: draws.append(1) or draw(*given))

    def steps_in(count):
        aggregates = {f"a{n}": {"hosts": [host["name"]], "stack": "default"} for n in range(count)}
        draws.clear()
        refusal(fleet_of(host, aggregates=aggregates), {"query": query}, errors.InvalidRequest)
        return len(draws)

    assert steps_in(10) < 2 * steps_in(1)
