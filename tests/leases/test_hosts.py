"""What becomes of a lease when its hosts fail, or are taken away."""

import pytest

from scheduler import errors
from tests.support.leases import Site
from tests.support.shapes import host


def card_host(name, fault=False, **rest):
    return host(name, children=[{"name": "gpu0", "inventory": {"PGPU": 1}, "fault": fault}], **rest)


def test_a_reservation_moves_off_a_host_that_goes_down():
    site = Site([card_host("spare", ram=9000), card_host("steady")])
    site.update_capabilities(card_host("flaky"))
    site.lease("r", 60, 60, count=2)
    assert site.where("r") == ["flaky", "steady"]
    site.until(61)
    assert site.where("r") == ["spare", "steady"]
    assert site.story("r") == [("move", 1.5), ("start", 60)]
    assert site.list_lease_events()[0]["reason"] == "a host is down"


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda site: site.advance(1000), "a host is down"),
        (lambda site: site.disable_host("h", "a secret"), "a host is disabled"),
        (
            lambda site: site.update_capabilities(card_host("h", "hot")),
            "a device has failed or gone",
        ),
        (lambda site: site.update_capabilities(host("h")), "a device has failed or gone"),
        (lambda site: site.delete_host("h", release_claims=True), "a host has been deleted"),
    ],
)
def test_with_nowhere_to_go_it_is_at_risk_until_there_is(mishap, cause):
    site = Site(0, options={"host_timeout": 900})
    site.update_capabilities(card_host("h"))
    site.lease("r", 20, 60)
    mishap(site)
    assert site.get_lease("r")["at_risk"] == cause
    site.until(30)
    assert site.window("r")[0] == "reserved"
    site.apply({"hosts": [card_host("new")]})
    assert (site.window("r"), site.where("r")) == (("active", 30, 80), ["new"])
    assert [kind for kind, _ in site.story("r")] == ["at_risk", "move", "start"]


def test_the_risk_passes_when_the_host_comes_back():
    site = Site()
    site.lease("r", 20, 60)
    site.disable_host("h0", "repair")
    assert site.get_lease("r")["at_risk"]
    site.enable_host("h0")
    assert site.get_lease("r")["at_risk"] is None


def test_a_group_that_keeps_together_moves_together():
    site = Site([host(f"h{n}", 1, topology={"rack": f"r{n // 2}"}) for n in range(4)])
    site.lease("r", 20, 60, count=2, group={"name": "job", "policy": "same-rack"})
    before = site.where("r")
    site.disable_host(before[0], "repair")
    assert sorted(before + site.where("r")) == ["h0", "h1", "h2", "h3"]


def test_a_reservation_takes_the_queues_room_rather_than_fail():
    site = Site(2)
    site.lease("r", 20, 10, force_hosts=["h0", "h1"])
    (mine,) = site.where("r")
    (other,) = {"h0", "h1"} - {mine}
    site.queue("running", 15, force_hosts=[other])
    site.queue("waiting", 30, force_hosts=[other])
    site.disable_host(mine, "repair")
    assert (site.where("r"), site.window("waiting")) == ([other], ("queued", 30, 60))


def test_a_waiting_lease_is_planned_anew():
    site = Site(2)
    site.queue("short", 10)
    site.queue("long", 50)
    site.queue("waiting", 5)
    site.run("short")
    site.disable_host(site.where("short")[0], "repair")
    assert site.window("waiting") == ("queued", 50, 55)


def test_room_that_an_instance_is_in_moves_once_it_is_released():
    site = Site(2)
    site.lease("l", "now", 60)
    (claim,) = site.run("l")
    site.disable_host(claim["host"], "repair")
    assert (site.where("l"), site.get_lease("l")["at_risk"]) == (
        [claim["host"]],
        "a host is disabled",
    )
    site.release("l-0")
    assert site.run("l")[0]["host"] != claim["host"]
    assert site.get_lease("l")["at_risk"] is None


def test_a_host_with_a_reservation_is_not_deleted_by_accident():
    site = Site(2)
    site.lease("r", 20, 60)
    (name,) = site.where("r")
    with pytest.raises(errors.Conflict, match="has leases, r: disable it so that they move"):
        site.delete_host(name)
    assert site.drain_host(name)["instances"] == []
    site.delete_host(name)
    site.until(20)
    assert site.run("r")[0]["host"] != name


def test_a_backfilled_job_that_loses_its_host_does_not_delay_the_head():
    site = Site(3)
    site.lease("running", "now", 60, force_hosts=["h0"])
    site.queue("big", 60, count=2, force_hosts=["h0", "h1"])
    assert site.queue("small", 600)["state"] == "active"
    site.disable_host("h2", "repair")
    assert (site.window("big"), site.where("small")) == (("queued", 60, 120), ["h2"])


def test_an_instance_stays_in_its_lease_when_its_pool_is_deleted():
    pools = [{"name": n, "inventory": {"DISK_GB": 9}, "shares_with": "default"} for n in "pq"]
    site = Site([host("a"), host("b"), *pools])
    site.create_lease({"flavor": {"vcpus": 64, "root_gb": 5}}, "now", "1h", id="l")
    (claim,) = site.run("l")
    site.delete_host("p", release_claims=True)
    assert [c["allocations"] for c in site.list_claims()] == [{claim["host"]: {"VCPU": 64}}] * 2
