"""Instances that start inside a lease, and those that outstay it."""

import pytest

from scheduler import errors
from scheduler.agent import Publisher
from scheduler.conductor import act_on
from tests.support.leases import Site
from tests.support.shapes import ask, free, host, hosts_of, refusal, select, start


def test_a_leases_own_instances_get_its_selections():
    site = Site(3, gpus=4)
    members = [{"uuid": "big", "flavor": ask(gpus=3)["flavor"]}, {"uuid": "a"}, {"uuid": "b"}]
    lease = site.create_lease(ask(gpus=1, instances=members), "now", "1h", id="l")
    before = [free(site, f"h{n}") for n in range(3)]
    (first,) = site.select_destinations({"lease": "l", "instances": [{"uuid": "b"}]})["selections"]
    started = site.select_destinations({"lease": "l"})["selections"]

    def room(selections):
        return [(one["instance_uuid"], one["allocations"]) for one in selections]

    assert room(started) == room(lease["selections"]) and started[2] == first
    assert [free(site, f"h{n}") for n in range(3)] == before


def test_a_promise_outlasts_a_change_of_stack_but_binds_no_stranger():
    site = Site(gpus=2)
    site.lease("l", "now", 60, count=2)
    closed = {"filters": [{"name": "NumInstancesFilter", "max_instances_per_host": 0}]}
    site.apply({"stacks": {"default": closed}})
    refusal(site, {"lease": "l", "count": 1})
    refusal(site, ask("l-0", gpus=1, ram=512, lease="l"))
    assert len(site.run("l")) == 2


def test_any_instances_may_share_its_room_and_no_more():
    site = Site(2, gpus=8)
    (held,) = hosts_of(site.lease("l", "now", 60, gpus=4, vcpus=8, ram=8192))
    assert hosts_of(site.select_destinations(ask(gpus=1, count=3, lease="l"))) == [held] * 3
    assert "wanted 2, at most 1 free" in str(refusal(site, ask(gpus=2, lease="l")))
    refusal(site, {"lease": "l"})
    select(site, "last", gpus=1, lease="l")
    site.release("last")
    assert free(site, held) == 4
    select(site, "again", gpus=1, lease="l")


def test_a_pool_gives_only_what_the_lease_has_of_it():
    site = Site(
        [host("a"), {"name": "ceph", "inventory": {"DISK_GB": 99}, "shares_with": "default"}]
    )
    site.create_lease({"flavor": {"vcpus": 4, "root_gb": 10}}, "now", "1h", id="some")
    site.create_lease({"flavor": {"vcpus": 4}}, "now", "1h", id="none")
    disk = {"flavor": {"vcpus": 1, "root_gb": 6}}
    refusal(site, disk | {"lease": "none"})
    site.select_destinations(disk | {"lease": "some"})
    refusal(site, disk | {"lease": "some"})
    assert free(site, "ceph", "DISK_GB") == 89


def test_a_lease_and_its_instances_count_once():
    stack = {"filters": [{"name": "NumInstancesFilter", "max_instances_per_host": 2}]}
    site = Site(gpus=9, fleet={"stacks": {"default": stack}})
    web = {"name": "web", "policy": "anti-affinity", "max_per_domain": 2}
    site.lease("l", "now", 60, group=web)
    site.select_destinations({"lease": "l", "count": 1})
    select(site, group=web)
    refusal(site, ask())


def test_a_stranger_in_the_lease_cannot_break_its_group():
    site, web = Site(gpus=9), {"name": "web", "policy": "anti-affinity", "max_per_domain": 2}
    site.lease("l", "now", 60, count=2, gpus=2, vcpus=2, group=web)
    site.select_destinations(ask(gpus=1, ram=1, count=2, lease="l"))
    assert "anti-affinity" in str(refusal(site, {"lease": "l", "instances": [{"uuid": "l-1"}]}))


def test_only_an_active_lease_takes_instances():
    site = Site()
    site.lease("l", 5, 5, project_id="ml")
    assert "is reserved" in str(refusal(site, {"lease": "l"}, errors.Conflict))
    site.until(5)
    for wrong in ({"project_id": "other"}, {"aggregate": "other"}):
        refusal(site, {"lease": "l"} | wrong, errors.InvalidRequest)
    site.until(10)
    assert "is ended" in str(refusal(site, {"lease": "l"}, errors.Conflict))
    refusal(site, {"lease": "nobody's"}, errors.NotFound)


def test_alternates_and_moves_stay_inside_unless_an_aggregate_is_named():
    site = Site(3)
    site.lease("l", "now", 60, count=2, force_hosts=["h0", "h1"])
    first = select(site, "u", gpus=1, lease="l", force_hosts=["h0", "h1", "h2"])
    (other,) = {"h0", "h1"} - {first["host"]}
    assert first["alternates"] == [{"host": other}]
    with pytest.raises(errors.NoValidHost, match="not in its lease"):
        site.claim_alternate("u", "h2")
    site.claim_alternate("u", other)
    assert site.drain_host(other)["instances"][0]["fits_on"] == first["host"]
    site.enable_host(other)
    assert site.begin_move("u")["host"] == first["host"]
    assert site.confirm_move("u")["lease_id"] == "l"
    assert site.begin_move("u", {"aggregate": "default"})["host"] == "h2"
    assert site.confirm_move("u")["lease_id"] is None


def test_a_report_of_a_leased_instance_is_not_charged_again():
    site = Site(0, options={"host_timeout": 10**6})
    site.update_capabilities(host("h", 2, instances=[]))
    site.lease("l", "now", 60)
    site.run("l")
    site.update_capabilities(host("h", 2, instances=["l-0"], used={"PGPU": 1}))
    assert free(site, "h") == 1
    site.lease("then", 60, 5, gpus=2)
    site.until(10)
    site.update_capabilities(host("h", 2, instances=["l-0"], used={"PGPU": 1}))
    assert site.list_claims(orphans=True) == []


def test_an_instance_overstays_and_keeps_its_room():
    site = Site()
    site.lease("l", "now", 30)
    site.run("l")
    site.until(600)
    assert [(one["state"], one["overstaying"]) for one in site.list_leases()] == [
        ("ended", ["l-0"])
    ]
    assert [(c["overstays"], c["ends_at"]) for c in site.list_claims()] == [(True, None)]
    refusal(site, ask(gpus=1))
    site.refused("now", 5)
    site.refused(6000, 5)
    site.release("l-0")
    assert (site.list_leases(), free(site, "h0")) == ([], 1)


def test_an_instance_is_not_confirmed_after_its_lease():
    site = Site()
    site.lease("l", "now", 1)
    site.select_destinations({"lease": "l"})
    site.until(1)
    with pytest.raises(errors.Conflict, match="its lease has ended"):
        site.confirm("l-0")


def test_a_successor_moves_out_of_an_overstayers_way():
    site = Site([host("big", 1), host("small", 1, ram=9000)])
    site.lease("first", "now", 30)
    site.run("first")
    assert hosts_of(site.lease("second", 30, 30)) == ["big"]
    site.until(31)
    assert (site.where("second"), site.story("second")) == (
        ["small"],
        [("move", 30), ("start", 30)],
    )


@pytest.mark.parametrize(
    ("released", "story"),
    [(40, [("start", 40), ("end", 60)]), (70, [("end", 60)])],
)
def test_a_successor_with_nowhere_to_go_waits(released, story):
    site = Site()
    site.lease("first", "now", 30)
    site.run("first")
    site.lease("second", 30, 30)
    site.until(35)
    assert site.get_lease("second")["at_risk"] == "an instance overstays in its room"
    site.until(released)
    site.release("first-0")
    site.until(99)
    assert site.story("second", "at_risk", "start", "end") == [("at_risk", 30), *story]


def test_of_two_successors_one_starts_in_the_room_that_is_left():
    site = Site([{"name": "h", "inventory": {"VCPU": 8}}])
    half = {"flavor": {"vcpus": 4}}
    for name, begins in (("first", "now"), ("a", "+1h"), ("b", "+1h")):
        site.create_lease(half, begins, "1h", id=name)
    site.run("first")
    site.until(61)
    assert [site.window(name)[0] for name in "ab"] == ["active", "reserved"]
    assert len(site.run("a")) == 1


def test_foreign_use_delays_a_start():
    site = Site(0, options={"host_timeout": 10**6})
    site.update_capabilities(host("h", 1))
    site.lease("l", 5, 30)
    site.update_capabilities(host("h", 1, used={"PGPU": 1}))
    site.until(8)
    assert site.get_lease("l")["at_risk"] == "its room is in use"
    site.update_capabilities(host("h", 1))
    assert site.window("l") == ("active", 8, 35)


def test_a_conductor_acts_on_events_however_often_they_come():
    site, running = Site(2, preemption=True), {}
    start(site, "bystander")
    site.queue("job", 60, count=2, preemptible=True)
    site.lease("demo", 20, 10)
    seen, cursor = [], 0
    for minute in range(80):
        site.until(minute)
        while events := site.list_lease_events(after=cursor):
            for event in [*events, *site.list_lease_events()]:
                act_on(
                    site,
                    event,
                    build=lambda one: running.update({one["instance_uuid"]: one["host"]}),
                    stop=lambda uuid: running.pop(uuid, None),
                )
            cursor = events[-1]["cursor"]
        if not seen or seen[-1][1] != sorted(running):
            seen.append((minute, sorted(running)))
    job = ["job-0", "job-1"]
    assert seen == [(0, job), (20, ["demo-0"]), (30, job), (70, [])]
    assert [claim["instance_uuid"] for claim in site.list_claims()] == ["bystander"]


def test_a_repeated_start_builds_only_what_is_not_running():
    site, built = Site(2), []
    site.lease("l", "now", 60, count=2)
    (started,) = site.list_lease_events()
    # As if a conductor had died during this build.
    site.select_destinations({"lease": "l", "instances": [{"uuid": "l-1"}]})
    assert len(act_on(site, started, built.append, None)) == 2
    assert act_on(site, started, built.append, None) == []
    assert [one["instance_uuid"] for one in built] == ["l-0", "l-1"]


def test_a_conductor_does_not_rebuild_for_a_move_or_stumble_on_a_repeat():
    site, built = Site(3), []
    site.lease("l", "now", 60, count=2)
    (started,) = site.list_lease_events()
    act_on(site, started, built.append, None)
    site.release("l-0")
    site.disable_host(built[0]["host"], "repair")
    assert [
        act_on(site, event, built.append, None) for event in site.list_lease_events(after=1)
    ] == [[]]
    site.enable_host(built[0]["host"])
    site.begin_move("l-1", {"aggregate": "default"})
    site.confirm_move("l-1")
    assert [outcome.built for outcome in act_on(site, started, built.append, None)] == [True, False]


@pytest.mark.parametrize(("policy", "booked_on"), [("anti-affinity", "h0"), ("affinity", "h1")])
def test_a_successor_does_not_break_its_group_with_an_overstayer(policy, booked_on):
    site, group = Site(2, gpus=9), {"name": "web", "policy": policy}
    site.lease("first", "now", 30, group=group, force_hosts=["h0"])
    site.run("first")
    site.lease("second", 30, 30, group=group, force_hosts=[booked_on])
    site.until(35)
    assert site.get_lease("second")["at_risk"] == "a member of group 'web' is in the way"
    site.release("first-0")
    assert site.window("second") == ("active", 35, 60)


@pytest.mark.parametrize("is_private", [False, True])
def test_whole_hosts_do_not_start_on_top_of_foreign_use(is_private):
    site = Site(0, fleet={"stacks": {"default": {"driver": "baremetal"}}})
    site.update_capabilities(host("h", 1))
    if is_private:
        site.allocate_hosts("mine", "ml", 1, start="+1m")
    else:
        site.lease("l", 1, 5)
    site.update_capabilities(host("h", 1, used={"PGPU": 1}))
    site.until(1)
    assert [one["at_risk"] for one in site.list_leases()] == ["its room is in use"]


def test_a_host_that_lists_a_released_instance_is_not_empty():
    site = Site(0)
    site.update_capabilities(host("h", 1, instances=[]))
    site.lease("l", "now", 5)
    site.run("l")
    site.update_capabilities(host("h", 1, instances=["l-0"]))
    site.extend_lease("l", 1)
    site.end_lease("l")
    site.release("l-0")
    with pytest.raises(errors.NoValidHost, match="in use"):
        site.allocate_hosts("mine", "ml", 1)


@pytest.mark.parametrize(("hosts", "event"), [(2, "move"), (1, "at_risk")])
def test_a_lasting_overstay_does_not_wait_for_the_successors_start(hosts, event):
    site = Site([host("big", 1), host("small", 1, ram=9000)][:hosts])
    site.lease("first", "now", 30)
    site.run("first")
    site.lease("tomorrow", 1440, 30)
    site.until(90)
    assert site.story("tomorrow") == [(event, 31)]
    assert site.get_host("big")["providers"]["big"]["PGPU"]["claimed"] == 1
    site.release("first-0")
    assert site.get_lease("tomorrow")["at_risk"] is None


def test_stopping_on_the_notice_makes_a_clean_handover():
    site, cursor, stopped = Site(), 0, []
    site.lease("a", "now", 5)
    site.lease("b", 5, 5)
    for minute in range(11):
        site.until(minute)
        for event in site.list_lease_events(after=cursor):
            act_on(site, event, lambda _: None, stopped.append, stop_on_notice=True)
            cursor = event["cursor"]
    assert stopped == ["a-0", "b-0"]
    assert site.story("b") == [("start", 5), ("notice", 9), ("end", 10)]


def test_a_move_with_no_room_in_its_lease_says_how_to_leave():
    site = Site(2)
    site.lease("l", "now", 60)
    site.run("l")
    with pytest.raises(errors.NoValidHost, match=r"within what lease 'l' has left.*names an aggr"):
        site.begin_move("l-0")


def test_an_agent_does_not_take_a_reservation_for_its_instances_use():
    site = Site(0)
    with Publisher(site, host="h", probes=[], instance_type_extra_specs={"gpus": 2}) as publisher:
        publisher.publish()
        site.create_lease({"query": "resources=PGPU:1", "instances": [{"uuid": "u"}]}, "+1h", "1h")
        publisher.set_instances({"u": {}})
        publisher.publish()
        assert site.get_host("h")["free_now"] == {"PGPU": 2}


def test_a_preview_leaves_out_what_was_started_in_a_lease():
    site = Site()
    site.lease("l", "now", 60)
    site.run("l")
    assert site.preview({"disabled": {"h0": "repair"}})["replayed"] == 0
