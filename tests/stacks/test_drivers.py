"""Ties, chance, and bare metal."""

from collections import Counter

import pytest

from scheduler import Simulation, errors
from tests.support.shapes import ask, free, host, hosts_of, passing, refusal, select, stacked, start

ALIKE = [host(f"h{number:02}") for number in range(20)]


def test_a_simulation_settles_ties_the_same_way_each_time_whatever_order_the_hosts_came_in():
    def run(hosts, **options):
        simulation = Simulation({"hosts": hosts}, **options)
        return [hosts_of(simulation.select_destinations(ask(count=2))) for _ in range(5)]

    assert run(ALIKE) == run(ALIKE[::-1]) != run(ALIKE, seed=1)


def test_parallel_workers_do_not_all_want_the_same_host(connect, sqlite_ledger):
    connect(sqlite_ledger).apply({"hosts": ALIKE})
    workers = [connect(sqlite_ledger) for _ in range(10)]
    assert len({worker.explain(ask())["ranked"][0]["host"] for worker in workers}) > 1


@pytest.mark.parametrize("driver", ["filter", "chance", "baremetal"])
def test_explain_foretells_the_next_selection(driver):
    simulation = stacked(ALIKE, driver=driver)
    for _ in range(5):
        ranked = [entry["host"] for entry in simulation.explain(ask())["ranked"]]
        selection = select(simulation)
        assert [selection["host"], *(one["host"] for one in selection["alternates"])] == ranked[:3]
        assert len(set(ranked)) == len(ranked) > 15


def test_chance_is_even_among_the_hosts_that_pass_whatever_their_size():
    hosts = [host(f"h{n}", vcpus=1000 * n, capabilities={"ok": n < 5}) for n in range(1, 6)]
    simulation = stacked(hosts, driver="chance", filters=["ComputeCapabilitiesFilter"])
    answer = simulation.apply({"stacks": {"x": {"driver": "chance", "weighers": ["CPUWeigher"]}}})
    assert answer["warnings"] == ["stacks.x.weighers: the driver chance pays no heed to them"]
    simulation.update_aggregate("default", {"stack": "x"})
    request = ask(ram=0, count=1000, ignore_hosts=["h5"])
    counts = Counter(hosts_of(simulation.select_destinations(request)))
    assert sorted(counts) == ["h1", "h2", "h3", "h4"]
    assert min(counts.values()) > 200


@pytest.fixture
def metal():
    nodes = [
        host("m-gpu", gpus=2, vcpus=4, ram=4096),
        host("m-large", vcpus=64, ram=8192),
        host("m-medium", vcpus=16, ram=16384),
        host("m-small", vcpus={"total": 8, "allocation_ratio": 4, "max_unit": 1}, ram=32768),
    ]
    return Simulation(
        {
            "hosts": [*nodes, host("kvm", vcpus=8)],
            "stacks": {"metal": {"driver": "baremetal", "weighers": ["RAMWeigher"]}},
            "aggregates": {"metal": {"hosts": "m-*", "stack": "metal"}},
        }
    )


def test_an_instance_takes_the_whole_of_the_smallest_node_that_fits(metal):
    order = [select(metal, aggregate="metal", vcpus=2)["host"] for _ in range(4)]
    assert order == ["m-small", "m-medium", "m-large", "m-gpu"]
    assert metal.list_claims("m-gpu")[0]["allocations"] == {
        "m-gpu": {"VCPU": 4, "MEMORY_MB": 4096, "PGPU": 2}
    }
    assert "of 4 hosts, 4 in use" in str(refusal(metal, ask(aggregate="metal")))
    metal.release(metal.list_claims("m-large")[0]["instance_uuid"])
    assert passing(metal, ask(aggregate="metal")) == ["m-large"]


def test_metal_is_not_overcommitted(metal):
    assert select(metal, aggregate="metal", vcpus=9)["host"] == "m-medium"
    why = metal.explain(ask(aggregate="metal", vcpus=9))["rejected"]["m-small"]["why"]
    assert why == "short of VCPU (wanted 9, 8 in all)"


def test_a_node_that_shows_any_use_is_not_empty(metal):
    metal.update_capabilities(host("m-small", used={"VCPU": 1}))
    metal.update_capabilities(host("m-medium", instances=["stranger"]))
    assert passing(metal, ask(aggregate="metal")) == ["m-gpu", "m-large"]


def test_bare_metal_and_hypervisors_side_by_side(metal):
    assert hosts_of(metal.select_destinations(ask(count=4, vcpus=2))) == ["kvm"] * 4
    bulk = metal.select_destinations(ask(count=2, vcpus=10, aggregate="metal"))
    assert hosts_of(bulk) == ["m-medium", "m-large"]


def test_a_migration_stays_on_its_kind_of_host_unless_it_is_sent(metal):
    start(metal, "vm")
    metal.update_aggregate("metal", {"accepts": {}})
    start(metal, "node", gpus=1)
    metal.update_capabilities(host("kvm", gpus=1))
    with pytest.raises(errors.NoValidHost, match="gives out whole hosts, and the instance shares"):
        metal.begin_move("vm")
    (row,) = metal.drain_host("m-gpu")["instances"]
    assert "gives out shares, and the instance has a whole host" in row["refusal"]
    assert metal.begin_move("node", {"aggregate": "default"})["host"] == "kvm"


def test_a_node_held_whole_stays_whole_by_any_route_and_as_it_grows(metal):
    metal.create_aggregate("shared", {"hosts": "m-*", "stack": "default"})
    start(metal, "vm", aggregate="shared", force_hosts=["m-large"])
    assert "m-large" not in passing(metal, ask(aggregate="metal"))
    start(metal, "whole", aggregate="metal", force_hosts=["m-medium"])
    metal.update_capabilities(host("m-medium", gpus=4, vcpus=128))
    assert free(metal, "m-medium") == free(metal, "m-medium", "VCPU") == 0
    for vcpus in (0, 1):
        with pytest.raises(errors.NoValidHost):
            select(metal, vcpus=vcpus, ram=0, aggregate="shared", force_hosts=["m-medium"])
    metal.release("whole")
    assert free(metal, "m-medium") == 4


@pytest.mark.parametrize("counted", [0, 1, 2])
def test_a_whole_node_that_counts_its_gpus_has_no_more_than_before(counted):
    simulation = stacked([], driver="baremetal")
    node = host("node", vcpus={"total": 8, "allocation_ratio": 4})
    simulation.update_capabilities(node | {"capabilities": {"gpus": 2}, "instances": []})
    assert start(simulation, "u1")["allocations"]["node"]["VCPU"] == 8
    simulation.update_capabilities(node | {"capabilities": {"gpus": counted}, "instances": ["u1"]})
    simulation.release("u1")
    assert free(simulation, "node") == 2
