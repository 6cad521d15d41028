"""Immediate leases and reservations: their room, their times and their lives."""

from datetime import timedelta, timezone

import pytest

from scheduler import errors
from tests.support.leases import HOUR, Site
from tests.support.shapes import TENANT, ask, free, governed, host, hosts_of, refusal, select, start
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


def test_extending():
    site = Site(2)
    site.lease("mine", "now", 30, force_hosts=["h0"])
    site.run("mine")
    site.lease("next", 60, 30, force_hosts=["h0"])
    site.until(29.5)
    for _ in range(2):
        site.extend_lease("mine", "30m", token="once")
    with pytest.raises(errors.NoValidHost, match=r"cannot be extended to .*: its room is in use"):
        site.extend_lease("mine", 1)
    site.until(59)
    assert site.story("mine") == [("start", 0), ("notice", 29), ("notice", 59)]
    (claim,) = (claim for claim in site.list_claims() if claim["state"] == "active")
    assert (site.minute(claim["ends_at"]), claim["overstays"]) == (60, False)


def test_an_extension_heeds_the_stack_and_moves_what_has_not_started():
    stack = {"filters": [{"name": "NumInstancesFilter", "max_instances_per_host": 2}]}
    site = Site(gpus=9, fleet={"stacks": {"default": stack}})
    site.lease("running", "now", 30, count=2)
    site.lease("then", 30, 30)
    with pytest.raises(errors.NoValidHost, match="max_instances_per_host"):
        site.extend_lease("running", "1m")

    site = Site([host("big", 1), host("small", 1, ram=9000)])
    assert [hosts_of(site.lease(f"at{m}", m, 30)) for m in (30, 60)] == [["big"], ["big"]]
    assert hosts_of(site.extend_lease("at30", "5m")) == ["small"]
    assert site.story("at30") == [("move", 0)]


def test_ending_and_cancelling_free_the_room_and_are_safe_to_repeat():
    site = Site()
    site.lease("now", "now", 60)
    site.lease("later", 60, 60)
    site.until(10)
    for _ in range(2):
        assert site.cancel_lease("later")["state"] == "cancelled"
        assert site.end_lease("now")["state"] == "ended"
    assert (site.window("now"), site.story("later")) == (("ended", 0, 10), [("cancel", 10)])
    assert free(site, "h0") == 1
    with pytest.raises(errors.Conflict, match="has finished"):
        site.extend_lease("now", 60)


def test_an_id_makes_creating_safe_to_repeat():
    site = Site(2)
    first = site.create_lease(ask(gpus=1), "+1m", "1h", id="mine")
    assert site.create_lease(ask(gpus=1), "+1m", "1h", id="mine") == first
    site.advance(2 * HOUR)
    for project, duration, cause in (
        (None, "1h", "is ended: give a new id"),
        (None, "2h", "on other terms"),
        ("other", "1h", "in another project"),
    ):
        with pytest.raises(errors.Conflict, match=cause):
            site.create_lease(ask(gpus=1, project_id=project), "+1m", duration, id="mine")


def test_a_misspelt_name_is_pointed_out():
    site = Site()
    site.lease("train", "now", 5)
    for ask_about in (site.get_lease, lambda name: site.list_events(lease_id=name)):
        with pytest.raises(errors.NotFound, match="did you mean 'train'"):
            ask_about("trian")
    with pytest.raises(errors.InvalidRequest, match="did you mean 'default'"):
        site.list_leases(aggregate="defualt")
    with pytest.raises(errors.InvalidRequest, match="id: must be up to 64 letters"):
        site.lease("my/job", "now", 5)


def test_listing():
    site = Site()
    site.lease("over", "now", 1, project_id="a")
    site.until(2)
    site.lease("on", "now", 9, project_id="a")
    site.queue("waits", 9, project_id="b")

    def listed(**which):
        return [lease["id"] for lease in site.list_leases(**which)]

    assert (listed(), listed(finished=5)) == (["on", "waits"], ["over", "on", "waits"])
    assert (listed(state="ended"), listed(project_id="b")) == (["over"], ["waits"])
    site.create_aggregate("other")
    assert listed(aggregate="other") == []


def test_a_lease_outlives_its_flavor_and_keeps_its_aggregate():
    fleet = {"flavors": {"one": ask(gpus=1)["flavor"]}, "aggregates": {"gpu": governed("h0")}}
    site = Site(fleet=fleet)
    site.create_lease({"flavor": "one"}, "+1m", "1h", id="r")
    site.delete_flavor("one")
    with pytest.raises(errors.Conflict, match="'gpu' must go on governing while it has leases: r"):
        site.apply({}, prune=True)
    site.until(1)
    assert site.run("r")[0]["allocations"]["h0"]["PGPU"] == 1


def test_a_tenant_has_only_its_own(connect, sqlite_ledger):
    operator, tenant = connect(sqlite_ledger), connect(sqlite_ledger, context=TENANT)
    operator.apply({"hosts": [host("a")]})
    operator.create_lease(ask(project_id="other"), "now", "1h", priority=5, id="theirs")
    tenant.create_lease(ask(), "now", "1h", priority=-1, id="ours")
    assert [lease["id"] for lease in tenant.list_leases()] == ["ours"]
    assert [event["lease"]["id"] for event in tenant.list_events()] == ["ours"]
    for forbidden in (
        lambda: tenant.get_lease("theirs"),
        lambda: tenant.end_lease("theirs"),
        lambda: tenant.cancel_lease("theirs"),
        lambda: tenant.extend_lease("theirs", 5),
        lambda: tenant.select_destinations({"lease": "theirs"}),
        lambda: tenant.list_leases(project_id="other"),
        lambda: tenant.create_lease(ask(project_id="other"), "now", 5),
        lambda: tenant.create_lease(ask(), "best-effort", 5, priority=1),
    ):
        with pytest.raises(errors.Forbidden):
            forbidden()


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        (90, 90),
        ("90", 90),
        (0.2, 1),
        ("+2h", 7200),
        ("1.5H", 5400),
        ("1d 1m", 86460),
        ("0.1h", 360),
    ],
)
def test_durations(duration, seconds):
    assert Site().create_lease(ask(), "now", duration)["duration"] == seconds


def test_a_start_in_any_zone():
    site = Site()
    then = (site.now + timedelta(hours=2)).astimezone(timezone(timedelta(hours=-7, minutes=-30)))
    for written in (
        then,
        timedelta(hours=2),
        then.isoformat(),
        f"{site.now + timedelta(hours=2):%Y-%m-%d %H:%M:%SZ}",
    ):
        lease = site.create_lease(ask(), written, timedelta(minutes=5))
        assert site.window(lease["id"]) == ("reserved", 120, 125)


@pytest.mark.parametrize(
    ("begins", "duration", "cause"),
    [
        ("2999-01-01T09:00:00", "1h", "start: 2999-01-01T09:00:00 has no time zone"),
        ("2001-01-01T09:00:00Z", "1h", "start: 2001-01-01T09:00:00Z is in the past; it is now 2"),
        ("-5m", "1h", "start: -5m is in the past"),
        ("+-5m", "1h", r"start: \+-5m is in the past"),
        ("tomorrow", "1h", "start: must be now, best-effort, like"),
        ("+soon", "1h", "start: must be seconds, or like 90m"),
        ("9999-12-31T23:00:00Z", "1h", "start: must be under 100 years ahead"),
        ("now", 0, "duration: must be more than zero, not 0"),
        ("now", "0m", "duration: must be more than zero"),
        ("now", -5, "duration: must be more than zero"),
        ("now", "2 weeks", "duration: must be seconds, or like 90m"),
        ("now", True, "duration: must be seconds"),
        ("now", float("nan"), "duration: must be seconds"),
        ("now", 1e30, "duration: must be under 100 years"),
        ("now", None, "duration: is required"),
    ],
)
def test_a_bad_time_is_named(begins, duration, cause):
    site = Site()
    with pytest.raises(errors.InvalidRequest, match=cause):
        site.create_lease(ask(), begins, duration)
    assert site.list_leases() == []


def test_the_commands(run, as_json, tmp_path):
    (tmp_path / "fleet.json").write_text('{"hosts": [{"name": "a", "inventory": {"VCPU": 2}}]}')
    run("apply", "fleet.json")
    run("aggregate", "set", "default", "--backfill", "off", "--preemption")
    shown = as_json("aggregate", "show", "default")
    assert (shown["backfill"], shown["preemption"]) == ("off", True)
    create = "lease", "create", "--vcpus", "2", "--duration", "1h", "--id"
    assert as_json(*create, "first")["state"] == "active"
    assert as_json(*create, "second", "--start", "best-effort", "--priority", "3")["position"] == 1
    status, _, complaint = run(*create, "third")
    assert status == 1 and "the earliest start that would fit is" in complaint
    assert as_json("select", "--lease", "first")[0]["host"] == "a"
    assert as_json("lease", "cancel", "second")["state"] == "cancelled"
    assert as_json("lease", "extend", "first", "30m")["duration"] == 5400
    assert as_json("lease", "end", "first")["overstaying"]
    assert [row["id"] for row in as_json("lease", "list")] == ["first"]
    assert [row["type"] for row in as_json("lease", "events", "first", "--after", "1")] == [
        "lease.end"
    ]
    assert "overstaying" in run("lease", "show", "first")[1]


def test_no_time_goes_beyond_the_horizon():
    site = Site(backfill="conservative")
    site.create_lease(ask(gpus=1), "now", "36000d", id="long")
    with pytest.raises(errors.InvalidRequest, match="under 100 years in all"):
        site.extend_lease("long", "36000d")
    starts = [site.create_lease(ask(gpus=1), "best-effort", "36000d")["start"] for _ in range(2)]
    assert starts[0] and starts[1] is None


def test_an_extension_keeps_a_host_that_has_left_the_aggregate():
    site = Site()
    site.lease("l", "now", 5)
    site.create_aggregate("other", governed("h0"))
    assert site.extend_lease("l", "5m")["duration"] == 600


def test_an_extension_heeds_the_group_of_an_instance_inside():
    site, apart = Site(gpus=9), {"name": "web", "policy": "anti-affinity"}
    site.lease("l", "now", 30)
    start(site, "u", lease="l", group=apart)
    site.lease("then", 30, 30, group=apart)
    with pytest.raises(errors.NoValidHost, match="a member of group 'web' is in the way"):
        site.extend_lease("l", "1m")


def test_one_project_cannot_use_anothers_instance_id():
    site = Site(gpus=9)
    start(site, "running-0", project_id="a")
    site.lease("booked", 60, 5, project_id="a")
    with pytest.raises(errors.Conflict, match="another project is using that id"):
        site.lease("running", 60, 5, project_id="b")
    refusal(site, ask("booked-0", project_id="b"), errors.Conflict)
    assert site.lease("running", 60, 5, project_id="a")
