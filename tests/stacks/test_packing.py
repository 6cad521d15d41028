"""The stack gpu-packing."""

import pytest

from tests.support.shapes import ask, free, hosts_of, refusal, select
from tests.support.trees import cards, fleet_of, gpu_host, node, taken


def packed(*hosts, **aggregates):
    return fleet_of(*hosts, aggregates={"default": {"stack": "gpu-packing"}, **aggregates})


def shared(name, *frees, vcpus=64):
    """A host whose cards have this much free."""
    below = [
        card | {"used": {"PGPU": round(1 - left, 3)}}
        for card, left in zip(cards(len(frees), step_size=0.001), frees, strict=True)
    ]
    return node(name, *below, VCPU=vcpus, MEMORY_MB=10**6)


def teach(simulation, times=20, **details):
    """Let the aggregate see some requests, which then leave."""
    for _ in range(times):
        simulation.release(select(simulation, **details)["instance_uuid"])


@pytest.mark.parametrize("vcpus", [1, 8])
def test_eight_singles_leave_room_for_a_job_of_eight(vcpus):
    simulation = packed(gpu_host("a"), gpu_host("b"))
    (full,) = {select(simulation, gpus=1, vcpus=vcpus)["host"] for _ in range(8)}
    assert select(simulation, gpus=8)["host"] != full


def test_halves_fill_a_card_before_they_open_another():
    simulation = packed(gpu_host("a", step_size=0.001), gpu_host("b", step_size=0.001))
    answer = simulation.select_destinations(ask(gpus=0.5, count=6))
    paths = [path for one in answer["selections"] for path in one["allocations"] if "gpu" in path]
    assert (len(set(hosts_of(answer))), len(set(paths))) == (1, 3)


@pytest.mark.parametrize(("usual", "card"), [(0.5, "h/gpu1"), (0.8, "h/gpu0")])
def test_the_card_depends_on_what_the_aggregate_has_been_seeing(usual, card):
    simulation = packed(shared("h", 0.5, 0.8))
    teach(simulation, gpus=usual)
    assert card in taken(simulation, ask(gpus=0.3))


@pytest.mark.parametrize(("usual", "name"), [(0.5, "b"), (0.8, "a")])
def test_so_does_the_host_and_other_aggregates_have_no_say(usual, name):
    elsewhere = {"hosts": ["c"], "stack": "gpu-packing"}
    simulation = packed(shared("a", 0.5), shared("b", 0.8), shared("c", 1), elsewhere=elsewhere)
    teach(simulation, gpus=usual)
    teach(simulation, 100, gpus=round(1.3 - usual, 1), aggregate="elsewhere")
    assert select(simulation, gpus=0.3)["host"] == name


def test_refused_requests_are_a_part_of_the_mix():
    simulation = packed(shared("h", 0.5, 0.8))
    for _ in range(20):
        refusal(simulation, ask(gpus=0.5, specs={"capabilities:missing": "x"}))
    assert "h/gpu1" in taken(simulation, ask(gpus=0.3))


def test_work_without_gpus_goes_where_it_starves_none():
    simulation = packed(shared("tight", 1, 1, vcpus=24), shared("roomy", 1, 1, 1, 1, vcpus=48))
    teach(simulation, gpus=1, vcpus=8)
    assert select(simulation, vcpus=12)["host"] == "roomy"
    simulation.select_destinations(ask(gpus=1, vcpus=8, count=6))
    assert free(simulation, "tight") == free(simulation, "roomy") == 0


def test_a_new_worker_learns_from_the_claims_in_the_ledger(connect, sqlite_ledger):
    first = connect(sqlite_ledger)
    hosts = [shared("h", 0.5, 0.8), shared("busy", 1, 1)]
    first.apply({"hosts": hosts, "aggregates": {"default": {"stack": "gpu-packing"}}})
    first.select_destinations(ask(gpus=0.5, count=4, force_hosts=["busy"]))
    assert "h/gpu1" in taken(connect(sqlite_ledger), ask(gpus=0.3))


def test_it_can_be_redefined_and_comes_back_when_that_is_deleted():
    simulation = packed()
    built_in = simulation.get_stack("gpu-packing")
    simulation.apply({"stacks": {"gpu-packing": {"weighers": {"RAMWeigher": -1}}}})
    assert simulation.get_stack("gpu-packing")["weighers"] == {"RAMWeigher": -1}
    simulation.delete_stack("gpu-packing")
    assert simulation.get_stack("gpu-packing") == built_in
