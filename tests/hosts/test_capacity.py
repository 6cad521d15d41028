"""free = capacity - claimed - foreign."""

import itertools

import pytest

from scheduler import Simulation, errors
from tests.support.shapes import ask, free, host, select, stacked, start
from tests.support.trees import fleet_of, node, taken


def cards(*names, **rest):
    children = [{"name": name, "inventory": {"PGPU": 1}, **rest.get(name, {})} for name in names]
    return host("h", children=children)


@pytest.fixture
def simulation():
    simulation = Simulation()
    simulation.update_capabilities(host("h", gpus=4))
    return simulation


def test_capacity_takes_off_the_reserve_and_then_applies_the_ratio():
    inventory = {"VCPU": {"total": 8, "reserved": 1, "allocation_ratio": 1.5}}
    assert free(Simulation({"hosts": [{"name": "h", "inventory": inventory}]}), "h", "VCPU") == 10


def test_use_is_foreign_unless_a_listed_instance_explains_it(simulation):
    start(simulation, "listed", gpus=1)
    start(simulation, "not yet listed", gpus=1)
    simulation.update_capabilities(host("h", gpus=4, used={"PGPU": 2}, instances=["listed"]))
    stock = simulation.get_host("h")["providers"]["h"]["PGPU"]
    assert stock == {"capacity": 4, "claimed": 2, "booked": 0, "foreign": 1, "free": 1}


def test_without_instances_a_report_includes_active_claims_but_not_pending_ones(simulation):
    start(simulation, "active", gpus=1)
    select(simulation, "pending", gpus=1)
    simulation.update_capabilities(host("h", gpus=4, used={"PGPU": 2}))
    assert free(simulation, "h") == 1


def test_confirming_a_claim_does_not_explain_away_earlier_foreign_use(simulation):
    simulation.update_capabilities(host("h", gpus=4, used={"PGPU": 3}))
    start(simulation, "u1", gpus=1)
    assert free(simulation, "h") == 0


def test_a_released_instance_that_its_node_goes_on_listing_is_foreign(simulation):
    start(simulation, "u1", gpus=1)
    report = host("h", gpus=4, used={"PGPU": 1}, instances=["u1"])
    simulation.update_capabilities(report)
    simulation.release("u1")
    assert free(simulation, "h") == 4
    simulation.update_capabilities(report)
    assert free(simulation, "h") == 3


def test_a_fleet_files_use_is_all_foreign():
    fleet = {"hosts": [host("h", gpus=4, used={"PGPU": 1})]}
    simulation = Simulation(fleet)
    start(simulation, "u1", gpus=1)
    simulation.apply({"hosts": [host("h", gpus=4, used={"PGPU": 1}, instances=["u1"])]})
    assert free(simulation, "h") == 2


def test_a_count_with_instances_is_added_to_their_claims():
    simulation = Simulation()
    simulation.update_capabilities(host("h", capabilities={"gpus": 3}, instances=[]))
    start(simulation, "u1", gpus=1)
    simulation.update_capabilities(host("h", capabilities={"gpus": 1}, instances=["u1"]))
    assert simulation.get_host("h")["providers"]["h"]["PGPU"]["capacity"] == 2
    assert free(simulation, "h") == 1


def test_a_count_that_falls_for_no_claim_of_ours_is_foreign_use():
    simulation = Simulation()
    for count in (4, 1, 2):
        simulation.update_capabilities(host("h", capabilities={"gpus": count}))
        assert free(simulation, "h") == count


def test_a_broadcast_and_a_fleet_file_merge_except_in_what_is_counted():
    declared = host("h", gpus=8, topology={"zone": "z1", "rack": "r1"})
    simulation = Simulation({"hosts": [declared | {"capabilities": {"a": 1, "b": 1, "gpus": 8}}]})
    simulation.update_capabilities(host("h", topology={"rack": "r2"}, capabilities={"b": 2}))
    merged = simulation.get_host("h")
    assert merged["topology"] == {"zone": "z1", "rack": "r2"}
    assert merged["capabilities"] == {"a": 1, "b": 2}
    assert "PGPU" not in merged["free"]


def test_a_fault_covers_the_providers_below_it():
    numa = {"name": "numa0", "fault": "too hot", "children": cards("gpu0")["children"]}
    simulation = Simulation({"hosts": [host("h", children=[numa])]})
    assert simulation.get_host("h")["faults"] == {"h/numa0/gpu0": "too hot"}
    with pytest.raises(errors.NoValidHost):
        select(simulation, gpus=1)


def test_a_claim_whose_path_vanishes_counts_against_the_new_paths(simulation):
    start(simulation, "old", gpus=3)
    simulation.update_capabilities(cards("gpu0", "gpu1", "gpu2", "gpu3"))
    assert simulation.list_claims()[0]["vanished"] == ["h"]
    start(simulation, "new", gpus=1)
    assert free(simulation, "h") == 0
    simulation.release("old")
    assert free(simulation, "h") == 3


def test_such_a_claim_is_charged_where_the_node_sees_it(simulation):
    start(simulation, "old", gpus=1)
    report = cards("gpu0", "gpu1", gpu1={"used": {"PGPU": 1}})
    simulation.update_capabilities(report | {"instances": ["old"]})
    assert free(simulation, "h") == 1
    assert "h/gpu0" in select(simulation, gpus=1)["allocations"]


def test_a_lost_card_does_not_count_against_those_that_remain():
    simulation = Simulation()
    simulation.update_capabilities(cards("gpu0", "gpu1"))
    assert "h/gpu0" in start(simulation, "u1", gpus=1)["allocations"]
    simulation.update_capabilities(cards("gpu1"))
    assert simulation.list_claims()[0]["vanished"] == ["h/gpu0"]
    assert free(simulation, "h") == 1


@pytest.mark.parametrize(
    ("spans", "most"),
    [([(0, 10), (10, 20)], 1), ([(0, 10), (9, 20)], 2), ([(0, 99), (5, 6), (7, 99)], 2)],
)
def test_claims_count_together_only_while_they_overlap(spans, most):
    simulation = Simulation({"hosts": [host("h", gpus=4)]})
    for begins, ends in spans:
        simulation.create_lease(ask(gpus=1), f"+{begins}", ends - begins)
    assert free(simulation, "h") == 4 - most


def test_a_report_that_leaves_the_count_out_does_not_erase_the_highest_seen():
    simulation = Simulation()
    simulation.update_capabilities(host("h", capabilities={"gpus": 2}))
    start(simulation, "u1", gpus=1)
    for capabilities in ({}, {"gpus": 1}):
        simulation.update_capabilities(host("h", capabilities=capabilities))
    assert free(simulation, "h") == 1


def test_a_card_that_moves_to_another_parent_keeps_its_claim():
    simulation, gpus = fleet_of(), [node(f"gpu{n}", PGPU=1) for n in (0, 1)]
    simulation.update_capabilities(node("h", *gpus))
    taken(simulation, query="resources=PGPU:1", instances=[{"uuid": "first"}])
    (held,) = taken(simulation, query="resources=PGPU:1")
    simulation.release("first")
    simulation.update_capabilities(node("h", node("n0", gpus[0]), node("n1", gpus[1])))
    ((left,),) = simulation.candidates("resources=PGPU:1")
    assert (held, left) == ("h/gpu1", "h/n0/gpu0")


CUTS = {
    "PGPU": node("gpu0", PGPU=1),
    "CUSTOM_MIG_3G": node("gpu0", node("a", CUSTOM_MIG_3G=1), node("b", CUSTOM_MIG_3G=1)),
    "CUSTOM_MIG_7G": node("gpu0", node("c", CUSTOM_MIG_7G=1)),
}


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(CUTS, 2)))
def test_a_card_that_is_cut_up_differently_under_a_claim_is_not_given_out_again(before, after):
    simulation = fleet_of()
    simulation.update_capabilities(node("h", node("n0", CUTS[before], VCPU=1)))
    taken(simulation, query=f"resources={before}:1", instances=[{"uuid": "u"}])
    simulation.update_capabilities(node("h", node("n0", CUTS[after], node("f", FPGA=1), VCPU=1)))
    assert (free(simulation, "h", after), free(simulation, "h", "FPGA")) == (0, 1)
    simulation.release("u")
    assert free(simulation, "h", after) > 0


def test_a_socket_that_becomes_two_nodes_has_no_more_to_give():
    simulation = fleet_of()
    simulation.update_capabilities(node("h", node("n0", VCPU=16)))
    select(simulation, "u", vcpus=12, ram=0)
    simulation.update_capabilities(node("h", node("n0", VCPU=8), node("n1", VCPU=8)))
    assert free(simulation, "h", "VCPU") == 4
    simulation.release("u")
    assert free(simulation, "h", "VCPU") == 16


def test_a_resize_in_place_explains_the_larger_size_and_not_the_sum():
    simulation = Simulation({"hosts": [host("h", vcpus=8)]})
    start(simulation, "u1", vcpus=2)
    simulation.begin_move("u1", {"resize": {"vcpus": 4}})
    simulation.update_capabilities(host("h", vcpus=8, used={"VCPU": 5}, instances=["u1"]))
    assert free(simulation, "h", "VCPU") == 3


def test_a_claim_on_the_whole_host_explains_the_use_of_what_it_has_gained():
    simulation = stacked([host("h", gpus=1)], driver="baremetal")
    start(simulation, "u1")
    simulation.update_capabilities(host("h", gpus=2, used={"PGPU": 2}, instances=["u1"]))
    simulation.release("u1")
    assert free(simulation, "h") == 2


class Unlisting:
    """A node with four GPUs that does not list its instances."""

    def __init__(self, describe, name="h"):
        self.cloud, self._describe, self._name = Simulation(), describe, name
        if name != "h":
            self.cloud.apply({"hosts": [host("h")]})
        self.sees(0)

    def sees(self, used):
        """Reports that use, and returns what is free then."""
        self.cloud.update_capabilities(self._describe(used))
        return free(self.cloud, self._name)

    def start(self, *uuids):
        for uuid in uuids:
            start(self.cloud, uuid, gpus=1)


@pytest.fixture(params=["used", "free count", "pool"])
def unlisting(request):
    if request.param == "used":
        return Unlisting(lambda used: host("h", gpus=4, used={"PGPU": used}))
    if request.param == "free count":
        return Unlisting(lambda used: host("h", capabilities={"gpus": 4 - used}))
    pool = {"name": "p", "shares_with": ["default"], "inventory": {"PGPU": 4}}
    return Unlisting(lambda used: pool | {"used": {"PGPU": used}}, "p")


def test_a_claim_explains_use_only_once_use_has_risen_to_cover_it(unlisting):
    unlisting.sees(3)
    unlisting.start("u1")
    assert unlisting.sees(3) == 0
    with pytest.raises(errors.NoValidHost):
        unlisting.start("u2")
    assert [unlisting.sees(used) for used in (4, 3)] == [0, 1]


def test_or_a_claim_timeout_after_it_was_confirmed(unlisting):
    unlisting.sees(1)
    select(unlisting.cloud, "u1", gpus=1)
    unlisting.cloud.advance(290)
    unlisting.sees(1)
    unlisting.cloud.confirm("u1")
    for seconds, left in (0, 2), (299, 2), (1, 3):
        unlisting.cloud.advance(seconds)
        assert unlisting.sees(1) == left


def test_that_holds_if_no_report_came_before_a_late_confirmation(unlisting):
    unlisting.sees(1)
    select(unlisting.cloud, "u1", gpus=1)
    unlisting.cloud.advance(295)
    unlisting.cloud.confirm("u1")
    for seconds, left in (10, 2), (290, 2), (5, 3), (1, 3):
        unlisting.cloud.advance(seconds)
        assert unlisting.sees(1) == left


def test_a_rise_does_not_say_which_of_several_claims_has_started(unlisting):
    unlisting.sees(1)
    unlisting.start("u1", "u2")
    assert [unlisting.sees(used) for used in (1, 2)] == [1, 1]
    unlisting.cloud.release("u1")
    assert unlisting.sees(1) == 2


def test_the_use_of_a_released_instance_does_not_cover_the_next_claim(unlisting):
    unlisting.sees(1)
    unlisting.start("u1")
    unlisting.sees(2)
    unlisting.cloud.release("u1")
    unlisting.start("u2")
    assert [unlisting.sees(used) for used in (2, 1, 2)] == [2, 2, 2]


def test_a_rise_beside_a_claim_that_was_never_confirmed_stays_foreign(unlisting):
    select(unlisting.cloud, "given up", gpus=1)
    unlisting.sees(1)
    unlisting.cloud.release("given up")
    unlisting.start("u1")
    assert unlisting.sees(1) == 2


@pytest.mark.parametrize("foreign", [0, 1])
@pytest.mark.parametrize("steps", ["select confirm run", "select run confirm"])
@pytest.mark.parametrize("at_once", [1, 3])
def test_a_host_whose_use_follows_its_claims_fills_and_fills_again(
    unlisting, foreign, steps, at_once
):
    cloud, used = unlisting.cloud, foreign
    uuids = [f"u{number}" for number in range(4 - foreign)]
    for _ in range(2):
        assert unlisting.sees(used) == len(uuids)
        for first in range(0, len(uuids), at_once):
            for step, uuid in itertools.product(steps.split(), uuids[first : first + at_once]):
                if step == "select":
                    select(cloud, uuid, gpus=1)
                elif step == "confirm":
                    cloud.confirm(uuid)
                used += step == "run"
                left = unlisting.sees(used)
            assert left == 4 - used
        for uuid in uuids:
            cloud.release(uuid)
            unlisting.sees(used)
            used -= 1
            assert unlisting.sees(used) == 4 - used


def test_neither_end_of_a_move_explains_away_foreign_use():
    simulation = Simulation()

    def free_when(**used):
        for name, amount in used.items():
            simulation.update_capabilities(host(name, gpus=2, used={"PGPU": amount}))
        return [free(simulation, name) for name in "ab"]

    free_when(a=1, b=1)
    start(simulation, "u1", gpus=1, force_hosts=["a"])
    simulation.advance(1000)
    free_when(a=2, b=1)
    simulation.begin_move("u1")
    assert free_when(a=1, b=1) == [0, 0]
    simulation.confirm_move("u1")
    assert free_when(b=1) == [1, 0]


def test_use_that_rises_bit_by_bit_covers_only_its_own_class():
    simulation = Simulation()

    def free_when(gpus, ram):
        used = {"PGPU": gpus, "MEMORY_MB": ram}
        simulation.update_capabilities(host("h", gpus=2, ram=100, used=used))
        return free(simulation, "h"), free(simulation, "h", "MEMORY_MB")

    free_when(1, 10)
    start(simulation, "u1", gpus=1, ram=50)
    assert [free_when(1, ram) for ram in (10, 30, 60, 55)] == [(0, 40)] * 3 + [(0, 45)]


def test_a_first_broadcast_does_not_explain_away_a_fleet_files_use():
    report = host("h", gpus=2, used={"PGPU": 1})
    simulation = Simulation({"hosts": [report]})
    start(simulation, "u1", gpus=1)
    simulation.update_capabilities(report)
    assert free(simulation, "h") == 0
