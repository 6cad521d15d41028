"""A flavor's amounts, in a tree of providers."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scheduler import Simulation, errors
from tests.support.shapes import ask, free, host, passing, select


def numa(name, gpus, vcpus=8, **card):
    children = [
        {"name": f"gpu{n}", "inventory": {"PGPU": {"total": 1, **card}}} for n in range(gpus)
    ]
    return {"name": name, "inventory": {"VCPU": vcpus, "MEMORY_MB": 8192}, "children": children}


def tree(*children):
    return Simulation(
        {"hosts": [{"name": "h", "inventory": {"DISK_GB": 99}, "children": children}]}
    )


def test_devices_cpus_and_memory_stay_under_one_numa_node():
    simulation = tree(numa("n0", gpus=1), numa("n1", gpus=2))
    request = ask(gpus=2)
    request["flavor"]["root_gb"] = 10
    assert simulation.select_destinations(request)["selections"][0]["allocations"] == {
        "h": {"DISK_GB": 10},
        "h/n1": {"VCPU": 1, "MEMORY_MB": 1024},
        "h/n1/gpu0": {"PGPU": 1},
        "h/n1/gpu1": {"PGPU": 1},
    }


def test_an_amount_is_split_only_when_it_has_to_be():
    simulation = tree(numa("n0", 0, vcpus=2), numa("n1", 0, vcpus=8), numa("n2", 0, vcpus=4))
    assert select(simulation, vcpus=3, ram=0)["allocations"] == {"h/n2": {"VCPU": 3}}
    pieces = select(simulation, vcpus=10, ram=0)["allocations"]
    assert pieces == {"h/n1": {"VCPU": 8}, "h/n0": {"VCPU": 2}}


def test_shares_add_up_exactly_and_each_comes_from_one_card():
    simulation = tree(numa("n0", gpus=2, step_size=0.001))
    simulation.select_destinations(ask(gpus=0.6, count=2))
    assert free(simulation, "h") == 0.8
    with pytest.raises(
        errors.NoValidHost, match=r"not together \(wanted 0\.6; 0\.8 free, at most 0\.4 together\)"
    ):
        select(simulation, gpus=0.6)
    simulation.select_destinations(ask(gpus=0.1, count=8, vcpus=0, ram=0))
    assert free(simulation, "h") == 0


def test_a_card_gives_no_shares_unless_its_step_allows():
    assert passing(tree(numa("n0", gpus=1)), ask(gpus=0.5)) == []


def test_the_only_host_that_fits_is_found_below_many_that_score_better():
    fussy = [host(f"h{n}", gpus={"total": 4, "step_size": 2}) for n in range(50)]
    simulation = Simulation({"hosts": [*fussy, host("last", gpus=3, ram=1024)]})
    selection = select(simulation, gpus=3)
    assert (selection["host"], selection["alternates"]) == ("last", [])


rules = st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(4, 9), st.integers(1, 4))


@settings(
    derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
@given(st.lists(rules, min_size=1, max_size=4), st.integers(1, 16))
def test_a_split_is_found_exactly_when_the_unit_rules_allow_one(providers, wanted):
    keys = ("total", "min_unit", "max_unit", "step_size")
    children = [
        {"name": f"p{n}", "inventory": {"VCPU": dict(zip(keys, rule, strict=True))}}
        for n, rule in enumerate(providers)
    ]
    allowed = {
        f"h/p{n}": [0, *(p for p in range(least, min(total, most) + 1) if p % step == 0)]
        for n, (total, least, most, step) in enumerate(providers)
    }
    simulation = tree(*children)
    if all(sum(pieces) != wanted for pieces in itertools.product(*allowed.values())):
        assert passing(simulation, ask(vcpus=wanted, ram=0)) == []
    else:
        allocations = select(simulation, vcpus=wanted, ram=0)["allocations"]
        assert sum(amounts["VCPU"] for amounts in allocations.values()) == wanted
        assert all(amounts["VCPU"] in allowed[path] for path, amounts in allocations.items())
