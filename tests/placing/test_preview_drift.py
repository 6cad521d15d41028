"""A preview shows what a file does, and not what has become of the fleet since."""

import pytest

from scheduler import Simulation
from tests.support.shapes import ask, host, in_order, refusal, select, start

NEW_HOST = {"hosts": [host("new", gpus=1, ram=10**6)]}


def a_lease_takes_it(cloud):
    cloud.create_lease(ask(gpus=1, force_hosts=["a"]), "now", "1h")


def a_reservation_takes_it(cloud):
    cloud.create_lease(ask(gpus=1, force_hosts=["a"]), "+1h", "1h")


def a_project_takes_the_host(cloud):
    cloud.allocate_hosts("team", "ml", 1, topology={"rack": "a"})


def an_instance_that_is_not_replayed_takes_it(cloud):
    image = {"properties": {"notes": "x" * 50_000}}
    start(cloud, "wordy", gpus=1, force_hosts=["a"], image=image)


def foreign_use_takes_it(cloud):
    cloud.update_capabilities(host("a", gpus=1, used={"PGPU": 1}))


def the_host_fails(cloud):
    cloud.update_capabilities(host("a", gpus=1, fault="overheated"))


def the_host_falls_silent(cloud):
    cloud.update_capabilities(host("a", gpus=1))
    cloud.advance(1000)
    assert not cloud.get_host("a")["up"]


def the_host_is_disabled(cloud):
    cloud.disable_host("a", "fan")


def the_host_is_deleted(cloud):
    cloud.delete_host("a")


def after_an_instance_on_a(names):
    hosts = [one | {"topology": {"rack": one["name"]}} for one in in_order(names, gpus=1)]
    cloud = Simulation({"hosts": hosts})
    assert start(cloud, "u", gpus=1)["host"] == "a"
    cloud.release("u")
    return cloud


def outcomes(preview):
    return {change["instance_uuid"]: change["outcome"] for change in preview["changes"]}


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize(
    "drift",
    [
        a_lease_takes_it,
        a_reservation_takes_it,
        a_project_takes_the_host,
        an_instance_that_is_not_replayed_takes_it,
        foreign_use_takes_it,
        the_host_fails,
        the_host_falls_silent,
        the_host_is_disabled,
        the_host_is_deleted,
    ],
)
def test_a_new_host_changes_nothing_for_an_instance_whose_room_has_gone_since(drift, names):
    cloud = after_an_instance_on_a(names)
    drift(cloud)
    preview = cloud.preview(NEW_HOST)
    assert (preview["replayed"], preview["changes"]) == (1, [])


def test_a_new_host_does_show_for_an_instance_whose_room_is_still_there():
    assert outcomes(after_an_instance_on_a("ab").preview(NEW_HOST)) == {"u": "elsewhere"}


def test_a_file_that_would_refuse_the_like_of_such_an_instance_shows_it():
    cloud = after_an_instance_on_a("ab")
    the_host_is_disabled(cloud)
    assert outcomes(cloud.preview({"disabled": {"b": "fan"}})) == {"u": "refused"}


def test_a_lease_is_in_the_way_of_the_requests_that_came_after_it():
    cloud = after_an_instance_on_a("a")
    a_lease_takes_it(cloud)
    refusal(cloud, ask("late", gpus=1))
    assert outcomes(cloud.preview(NEW_HOST)) == {"late": "placed"}


def test_nothing_changes_when_only_a_part_of_the_room_has_gone():
    cloud = Simulation({"hosts": [host("a", gpus=2)]})
    for uuid in ("u1", "u2"):
        start(cloud, uuid, gpus=1)
    for uuid in ("u1", "u2"):
        cloud.release(uuid)
    cloud.update_capabilities(host("a", gpus=2, used={"PGPU": 1}))
    assert cloud.preview({"hosts": [host("new", gpus=1, ram=2048)]})["changes"] == []


def test_a_request_that_was_cut_down_is_counted_and_not_replayed():
    cloud = Simulation({"hosts": [host("a")]})
    select(cloud, "small")
    refusal(cloud, ask(force_hosts=[f"elsewhere-{number}" for number in range(5000)]))
    preview = cloud.preview({"flavors": {"m1": {}}})
    assert (preview["replayed"], preview["too_large"]) == (1, 1)
