"""The room that immediate leases and reservations hold, and what it keeps out."""

import pytest

from scheduler import errors
from tests.support.leases import Site
from tests.support.shapes import ask, free, governed, host, hosts_of, refusal, select, start
from tests.support.trees import gpu_host


def test_a_reservation_from_booking_to_its_end():
    site = Site()
    assert site.lease("r", 90, 120)["state"] == "reserved"
    site.until(89)
    assert site.window("r") == ("reserved", 90, 210)
    site.until(90)
    assert site.window("r") == ("active", 90, 210)
    site.until(1000)
    assert site.window("r") == ("ended", 90, 210)
    assert site.story("r") == [("start", 90), ("notice", 209), ("end", 210)]
    assert (site.list_claims(), free(site, "h0")) == ([], 1)


def test_nothing_without_an_end_takes_reserved_room():
    site = Site()
    site.lease("r", 24 * 60, 60)
    assert "at most 0 free beside leases" in str(refusal(site, ask(gpus=1)))
    shown = site.get_host("h0")
    assert (shown["free"]["PGPU"], shown["free_now"]["PGPU"], shown["leases"]) == (0, 1, ["r"])
    assert shown["providers"]["h0"]["PGPU"] == {
        "capacity": 1,
        "claimed": 0,
        "booked": 1,
        "foreign": 0,
        "free": 0,
    }
    assert select(site)["host"] == "h0"


def test_work_that_ends_in_time_uses_reserved_room():
    site = Site()
    site.lease("r", 60, 60)
    site.refused("now", 61)
    site.lease("before", "now", 60)
    site.lease("after", 120, 5)
    site.until(200)
    assert site.starts() == {"before": 0, "r": 60, "after": 120}


def test_a_reservation_does_not_count_on_an_instance_leaving():
    site = Site()
    start(site, "u", gpus=1)
    error = site.refused(600, 5)
    assert error.earliest_start is None and "no later start would fit" in str(error)


def test_a_lease_is_all_or_nothing():
    site = Site(3)
    site.lease("first", "now", 30)
    error = site.refused("now", 10, count=3)
    assert "2 of 3 instances fit" in str(error)
    assert [claim["lease_id"] for claim in site.list_claims()] == ["first"]
    assert site.why(error.request_id)["call"] == "create_lease"


def test_a_refusal_gives_the_earliest_start_and_that_start_fits():
    site = Site(2)
    site.advance(0.4)
    site.zero = site.now.replace(microsecond=0)
    site.lease("a", "now", 60, force_hosts=["h0"])
    site.lease("b", "+80m", 60, force_hosts=["h1"])
    earliest = site.refused("+10m", 30, count=2).earliest_start
    assert site.minute(earliest) == 140
    assert site.minute(site.refused("+10m", 20, count=2).earliest_start) == 60
    assert site.lease("c", earliest, 30, count=2)["start"] == earliest


def test_the_earliest_start_heeds_trees_groups_and_filters():
    racks = [host(f"h{n}", 1, topology={"rack": f"r{n // 2}"}) for n in range(4)]
    site = Site([*racks, host("arm", 8, capabilities={"cpu_arch": "arm"})])
    for name, minutes in (("h0", 10), ("h1", 50), ("h2", 20), ("h3", 40)):
        site.lease(name, "now", minutes, force_hosts=[name])
    together = {"name": "job", "policy": "same-rack"}
    assert site.minute(site.refused("now", 5, count=2, group=together).earliest_start) == 40


def test_a_reservation_holds_particular_devices():
    site = Site([gpu_host("h")])
    pair = {"query": "resources_c=VCPU:2&resources_g=PGPU:1&same_subtree=c,g"}
    (held,) = site.create_lease(pair, "+1h", "1h")["selections"]
    (card,) = (path for path, some in held["allocations"].items() if "PGPU" in some)
    others = site.select_destinations(ask(gpus=1, count=free(site, "h")))["selections"]
    assert others and all(card not in one["allocations"] for one in others)


def test_a_reservation_holds_its_share_of_a_pool():
    pool = {"name": "ceph", "inventory": {"DISK_GB": 100}, "shares_with": ["default"]}
    site, disk = Site([host("a"), host("b"), pool]), {"flavor": {"vcpus": 1, "root_gb": 70}}
    site.create_lease(disk, "+1h", "1h")
    refusal(site, disk)
    site.create_lease(disk, "now", "1h")
    with pytest.raises(errors.NoValidHost) as raised:
        site.create_lease(disk, "+30m", "1h")
    assert site.minute(raised.value.earliest_start) == 120


def test_filters_and_weighers_see_only_what_overlaps():
    stack = {"filters": [{"name": "NumInstancesFilter", "max_instances_per_host": 2}]}
    site = Site(gpus=9, fleet={"stacks": {"default": stack}})
    for hour in range(5):
        site.lease(f"l{hour}", 60 * (hour + 1), 60)
    select(site)
    assert "max_instances_per_host" in str(site.refused(70, 5))
    site.lease("early", "now", 60)

    spreading = Site([host("big", 9), host("small", 9, ram=60000)])
    spreading.lease("a", 60, 60, ram=9000)
    assert [hosts_of(spreading.lease(f"at{m}", m, 5)) for m in (5, 70)] == [["big"], ["small"]]


def test_a_group_rule_holds_between_reservations_and_instances():
    site, apart = Site(2, gpus=9), {"name": "web", "policy": "anti-affinity"}
    assert site.lease("tonight", 60, 60, count=2, group=apart)
    assert site.lease("tomorrow", 1500, 60, count=2, group=apart)
    site.refused(90, 5, group=apart)
    refusal(site, ask(group=apart))
    refusal(site, ask(group=apart | {"policy": "affinity"}), errors.Conflict)
    site.until(60)
    assert sorted(claim["host"] for claim in site.run("tonight")) == ["h0", "h1"]


def test_nobody_joins_an_affinity_group_that_will_be_in_two_places():
    site, together = Site(2, gpus=9), {"name": "job", "policy": "affinity"}
    site.lease("a", 60, 10, group=together, force_hosts=["h0"])
    assert select(site, "u", group=together)["host"] == "h0"
    site.release("u")
    site.lease("b", 90, 10, group=together, force_hosts=["h1"])
    refusal(site, ask(group=together))


def test_bare_metal_is_reserved_whole_and_in_turn():
    site = Site(fleet={"stacks": {"default": {"driver": "baremetal"}}})
    site.lease("first", "now", 60, gpus=0)
    site.run("first")
    site.update_capabilities(host("h0", 1, instances=["first-0"]))
    assert site.minute(site.refused("now", 5, gpus=0).earliest_start) == 60
    assert site.lease("second", 60, 5, gpus=0)["selections"][0]["allocations"]["h0"]["VCPU"] == 64


def test_a_lease_tries_each_aggregate_of_its_route():
    aggregates = {"a": governed("h0", priority=1), "b": governed("h1")}
    site = Site(2, fleet={"aggregates": aggregates})
    assert [site.lease(f"l{m}", "now", m)["aggregate"] for m in (50, 20)] == ["a", "b"]
    assert site.minute(site.refused("now", 5).earliest_start) == 20
