"""Reports that are alike share their parsed parts, which must never show."""

import pytest

from scheduler import Simulation, errors
from tests.support.shapes import free, host


def server(name, **card):
    cards = [{"name": "gpu0", "inventory": {"PGPU": 1}} | card]
    return {"name": name, "children": [{"name": "numa0", "children": cards}]}


@pytest.mark.parametrize("card", [{"speed": 1}, {"inventory": {"PGPU": {"total": 1, "speed": 1}}}])
def test_a_key_that_was_ignored_in_a_broadcast_is_still_an_error_in_a_fleet(card):
    simulation = Simulation()
    for name in "ab":
        simulation.update_capabilities(server(name, **card))
        assert free(simulation, name) == 1
    with pytest.raises(errors.InvalidPolicy, match=r"children\[0\]\..*speed: unknown key"):
        simulation.apply({"hosts": [server("c", **card)]})


def test_parts_that_only_python_finds_equal_are_not_shared():
    simulation = Simulation({"hosts": [server("a")]})
    with pytest.raises(errors.InvalidRequest, match="must be a number, not true"):
        simulation.update_capabilities(server("b", inventory={"PGPU": True}))
    for value in 1, 1.0, True:
        simulation.update_capabilities(host("h", capabilities={"ssd": [value]}))
        assert repr(simulation.get_host("h")["capabilities"]["ssd"]) == repr([value])


def test_what_befalls_one_host_leaves_its_twin_alone():
    twins = [server(name) | {"capabilities": {"cpu": {"flags": ["aes"]}}} for name in "ab"]
    doubled = {"hosts": ["a"], "metadata": {"cpu_allocation_ratio": "2"}}
    for twin in twins:
        twin["inventory"] = {"VCPU": 4}
    simulation = Simulation({"hosts": twins, "aggregates": {"doubled": doubled}})
    simulation.get_host("a")["capabilities"]["cpu"]["flags"].clear()
    assert [simulation.get_host(name)["free"]["VCPU"] for name in "ab"] == [8, 4]
    assert simulation.get_host("b")["capabilities"]["cpu"] == {"flags": ["aes"]}


def test_a_flaw_deep_in_a_tree_is_found_without_trying_each_level_twice():
    tree = {"name": "n", "inventory": {"PGPU": -1}}
    for _ in range(31):
        tree = {"name": "n", "children": (tree,)}
    with pytest.raises(errors.InvalidRequest, match="must be greater than or equal to 0"):
        Simulation().update_capabilities(tree)
