"""Shared pools: one claim covers compute, storage and addresses."""

import pytest

from scheduler import errors
from tests.support.shapes import free, governed, hosts_of, in_order, passing, refusal
from tests.support.trees import fleet_of, node, pool, taken

EAST = {"east": {"hosts": ["a", "b"]}}


def vm(*uuids, disk=10, addresses=1, **rest):
    flavor = {"vcpus": 1, "root_gb": disk, "extra_specs": {"resources:IPV4_ADDRESS": addresses}}
    return {"flavor": flavor, **rest} | (
        {"instances": [{"uuid": u} for u in uuids]} if uuids else {}
    )


@pytest.fixture
def cloud():
    simulation = fleet_of(*in_order("abc"), aggregates=EAST)
    simulation.update_capabilities(pool("ceph", "east", DISK_GB=100))
    simulation.update_capabilities(pool("net", "east", IPV4_ADDRESS=3))
    return simulation


def test_one_claim_takes_from_the_host_and_its_pools_and_one_release_gives_all_back(cloud):
    assert passing(cloud, vm()) == ["a", "b"]
    expected = {"a": {"VCPU": 1}, "ceph": {"DISK_GB": 10}, "net": {"IPV4_ADDRESS": 1}}
    assert taken(cloud, vm("u")) == expected
    assert [claim["allocations"] for claim in cloud.list_claims("ceph")] == [expected]
    assert (cloud.get_host("a")["pools"], free(cloud, "ceph", "DISK_GB")) == (["ceph", "net"], 90)
    cloud.release("u")
    assert (free(cloud, "ceph", "DISK_GB"), free(cloud, "net", "IPV4_ADDRESS")) == (100, 3)


def test_its_hosts_share_one_capacity_and_a_refusal_claims_nothing(cloud):
    assert "3 of 4 instances fit" in str(refusal(cloud, vm(count=4)))
    assert free(cloud, "ceph", "DISK_GB") == 100
    taken(cloud, vm(addresses=2, force_hosts=["a"]))
    message = str(refusal(cloud, vm(addresses=2, force_hosts=["b"])))
    assert "short of IPV4_ADDRESS (wanted 2, at most 1 free)" in message


def test_a_pool_is_a_member_of_its_aggregates_but_never_a_destination(cloud):
    assert cloud.get_aggregate("east")["members"] == ["a", "b", "ceph", "net"]
    cloud.apply({"aggregates": {"all": governed("*")}})
    assert cloud.get_host("ceph")["aggregates"] == ["east"]
    storage = {"query": "resources=DISK_GB:10", "aggregate": "east"}
    assert passing(cloud, storage) == ["a", "b"]
    refusal(cloud, storage | {"force_hosts": ["ceph"]})


def test_local_disk_goes_first_and_a_disk_is_never_split_with_a_pool():
    simulation = fleet_of(node("a", VCPU=8, DISK_GB=50), pool("ceph", "default", DISK_GB=50))
    assert "100 free, at most 50 together" in str(refusal(simulation, vm(disk=80, addresses=0)))
    disks = [taken(simulation, vm(disk=30, addresses=0)) for _ in range(2)]
    assert disks == [{"a": {"VCPU": 1, "DISK_GB": 30}}, {"a": {"VCPU": 1}, "ceph": {"DISK_GB": 30}}]


def test_the_pool_that_fewer_hosts_depend_on_goes_first():
    pools = pool("everyone", "default", DISK_GB=10), pool("just-a", "near", DISK_GB=10)
    simulation = fleet_of(*in_order("ab", vcpus=1), *pools, aggregates={"near": {"hosts": ["a"]}})
    assert hosts_of(simulation.select_destinations(vm(addresses=0, count=2))) == ["a", "b"]


def test_hosts_with_a_disk_of_their_own_go_first_if_the_pool_is_too_small_for_all():
    hosts = [one | {"topology": {"rack": one["name"][0]}} for one in in_order(["a1", "a2", "b1"])]
    hosts[1]["inventory"]["DISK_GB"] = 100
    simulation = fleet_of(*hosts, pool("ceph", "default", DISK_GB=10))
    request = vm(addresses=0, group={"name": "g", "policy": "anti-affinity", "level": "rack"})
    assert "other choices might fit" in str(refusal(simulation, request | {"count": 3}))
    assert hosts_of(simulation.select_destinations(request | {"count": 2})) == ["a2", "b1"]


def test_a_host_that_became_a_pool_can_be_deleted_under_a_move():
    simulation = fleet_of(node("a", VCPU=8, DISK_GB=50), node("b", VCPU=8))
    taken(simulation, vm("u", addresses=0))
    simulation.apply({"hosts": [pool("a", "default", DISK_GB=50)]})
    simulation.begin_move("u")
    simulation.delete_host("a", release_claims=True)
    (claim,) = simulation.list_claims()
    assert (claim["allocations"], claim["move"]) == ({"b": {"VCPU": 1}}, None)


def test_an_edit_that_cuts_hosts_off_from_a_pool_gets_a_warning(cloud):
    assert (
        "the pool ceph no longer serves b"
        in cloud.remove_aggregate_hosts("east", ["b"])["warnings"]
    )


def test_a_pool_that_is_silent_disabled_or_faulty_takes_nothing_new(cloud):
    taken(cloud, vm("u"))
    cloud.disable_host("ceph", "rebalancing")
    assert "pool ceph is disabled" in cloud.explain(vm())["rejected"]["a"]["why"]
    cloud.enable_host("ceph")
    cloud.update_capabilities(pool("ceph", "east", DISK_GB=100) | {"fault": "no quorum"})
    assert passing(cloud, vm()) == []
    with pytest.raises(errors.Conflict, match="ceph has failed: no quorum"):
        cloud.confirm("u")
    cloud.advance(91)
    assert "pool net is down" in cloud.explain(vm())["rejected"]["a"]["why"]
    assert cloud.candidates("resources=IPV4_ADDRESS:1") == []


def test_a_pools_reported_use_includes_our_claims_once(cloud):
    taken(cloud, vm("u"))
    cloud.confirm("u")
    cloud.update_capabilities(pool("ceph", "east", DISK_GB=100, used={"DISK_GB": 25}))
    stock = cloud.get_host("ceph")["providers"]["ceph"]["DISK_GB"]
    assert stock == {"capacity": 100, "claimed": 10, "booked": 0, "foreign": 15, "free": 75}


def test_a_migration_keeps_its_disk_and_address_and_holds_them_once(cloud):
    taken(cloud, vm("u", disk=100, addresses=3))
    assert set(cloud.begin_move("u")["allocations"]) == {"b", "ceph", "net"}
    cloud.confirm_move("u")
    assert cloud.get_host("ceph")["providers"]["ceph"]["DISK_GB"]["claimed"] == 100
    cloud.release("u")
    assert free(cloud, "ceph", "DISK_GB") == 100


def test_an_aggregates_ratio_does_not_overcommit_a_pool(cloud):
    cloud.update_aggregate("east", {"metadata": {"disk_allocation_ratio": 4}})
    assert free(cloud, "ceph", "DISK_GB") == 100


def test_deleting_a_pool_leaves_its_instances_the_rest_of_their_claims(cloud):
    taken(cloud, vm("u"))
    with pytest.raises(errors.Conflict, match="ceph has claims, for u"):
        cloud.delete_host("ceph")
    cloud.delete_host("ceph", release_claims=True)
    assert cloud.list_claims()[0]["allocations"] == {"a": {"VCPU": 1}, "net": {"IPV4_ADDRESS": 1}}
    cloud.delete_host("a", release_claims=True)
    assert free(cloud, "net", "IPV4_ADDRESS") == 3


def test_a_whole_host_takes_only_its_share_of_a_pool(cloud):
    cloud.apply({"stacks": {"metal": {"driver": "baremetal"}}})
    allocations = taken(cloud, vm(hints={"stack": "metal"}, force_hosts=["a"]))
    assert (allocations["a"]["VCPU"], allocations["net"]) == (64, {"IPV4_ADDRESS": 1})
    assert passing(cloud, {"query": "resources=DISK_GB:90"}) == ["b"]


def test_a_pool_of_an_unknown_aggregate_gets_a_warning(cloud):
    (warning,) = cloud.apply({"hosts": [pool("nfs", "eest", DISK_GB=1)]})["warnings"]
    assert warning == "nfs.shares_with: no aggregate is named 'eest' yet; did you mean 'east'?"
