"""Whole hosts, as a project's private aggregate."""

import pytest

from scheduler import errors
from tests.support.leases import Site
from tests.support.shapes import TENANT, ask, governed, host, hosts_of, refusal, select, start


@pytest.fixture
def site():
    """`ml` has h0 to itself, of three hosts that are in every kind of aggregate."""
    aggregates = {"gpu": governed("h*"), "also": governed("h*"), "ssd": {"hosts": ["h*"]}}
    hosts = [host(f"h{n}", 2, vcpus=8 + n) for n in range(3)]
    site = Site(hosts, fleet={"aggregates": aggregates})
    assert site.allocate_hosts("mine", "ml", 1, "gpu")["hosts"] == ["h0"]
    return site


def test_its_project_lands_there_first_and_shares_the_hosts(site):
    placed = [select(site, gpus=1, project_id="ml") for _ in range(3)]
    assert [(one["aggregate"], one["host"] == "h0") for one in placed] == [
        ("mine", True),
        ("mine", True),
        ("also", False),
    ]


@pytest.mark.parametrize("project", ["other", "m?", None])
@pytest.mark.parametrize("aggregate", [None, "mine", "gpu", "also", "ssd", "default"])
def test_nobody_else_is_placed_there(site, aggregate, project):
    nothing = {"flavor": {}, "project_id": project, "aggregate": aggregate, "force_hosts": ["h0"]}
    refusal(site, nothing)
    with pytest.raises((errors.NoValidHost, errors.InvalidRequest)):
        site.create_lease(nothing, "+9h", "1h")


def test_nor_by_any_other_route(site):
    start(site, "u", project_id="other")
    for route in (
        lambda: site.claim_alternate("u", "h0"),
        lambda: site.begin_move("u", {"force_hosts": ["h0"]}),
        lambda: site.begin_move("u", {"aggregate": "mine"}),
        lambda: site.allocate_hosts("theirs", "other", 2),
        lambda: select(site, project_id="ml", aggregate="gpu", force_hosts=["h0"]),
    ):
        with pytest.raises(errors.NoValidHost):
            route()
    assert all("h0" not in way for way in site.candidates("resources=VCPU:1"))
    site.create_aggregate("new", governed("h0"))
    assert "in a private aggregate" in str(refusal(site, ask(aggregate="new")))


def test_a_project_is_no_pattern():
    site = Site()
    site.allocate_hosts("mine", "m*", 1)
    refusal(site, ask(project_id="ml", aggregate="mine"))
    assert select(site, project_id="m*")["aggregate"] == "mine"


def test_hosts_are_empty_and_chosen_by_capability():
    wanted = {"capabilities": {"gpu_arch": "hopper"}, "traits": ["FAST"], "topology": {"zone": "z"}}
    hosts = [
        host("good", 8, used={"MEMORY_MB": 900}, **wanted),
        host("claimed", 8, **wanted),
        host("reserved", 8, **wanted),
        host("listed", 8, instances=["stranger"], **wanted),
        host("used", 8, used={"PGPU": 1}, **wanted),
        host("few", 4, **wanted),
        *(host(f"no-{key}", 8, **wanted | {key: None}) for key in wanted),
    ]
    site = Site(hosts, accepts={"extra_specs": {"gpus": "*"}})
    select(site, gpus=1, force_hosts=["claimed"])
    site.lease("r", 600, 5, force_hosts=["reserved"])
    wanted["capabilities"] = {"gpu_arch": "hopper", "gpus": ">= 8"}
    with pytest.raises(errors.NoValidHost, match="1 of 2 hosts were found"):
        site.allocate_hosts("mine", "ml", 2, "default", **wanted)
    assert site.list_private_aggregates() == []
    assert site.allocate_hosts("mine", "ml", 1, "default", **wanted)["hosts"] == ["good"]


def test_the_source_must_be_open_to_the_project():
    stacks = {"tenancy": {"filters": ["AggregateMultiTenancyIsolation"]}}
    aggregates = {
        "by-rule": governed("h0", accepts={"projects": ["a"]}),
        "by-filter": governed("h1", stack="tenancy", metadata={"filter_tenant_id": "a"}),
    }
    site = Site(2, fleet={"stacks": stacks, "aggregates": aggregates})
    for name in aggregates:
        with pytest.raises(errors.NoValidHost):
            site.allocate_hosts(f"of-{name}", "b", 1, name)
        site.allocate_hosts(f"of-{name}", "a", 1, name)


def test_it_keeps_the_pools_of_its_source():
    pool = {"name": "ceph", "inventory": {"DISK_GB": 99}, "shares_with": ["default"]}
    site = Site([host("a"), pool])
    site.allocate_hosts("mine", "ml", 1)
    answer = site.select_destinations({"flavor": {"vcpus": 1, "root_gb": 9}, "project_id": "ml"})
    assert answer["selections"][0]["allocations"]["ceph"] == {"DISK_GB": 9}


def test_growing_shrinking_and_giving_back(site):
    assert site.resize_private_aggregate("mine", 3)["hosts"] == ["h0", "h1", "h2"]
    with pytest.raises(errors.NoValidHost):
        site.resize_private_aggregate("mine", 4)
    for name in ("h1", "h2"):
        start(site, f"on-{name}", project_id="ml", force_hosts=[name])
    for blocked in (
        lambda: site.resize_private_aggregate("mine", 1),
        lambda: site.release_hosts("mine", ["h1"]),
        lambda: site.release_hosts("mine"),
    ):
        with pytest.raises(errors.Conflict):
            blocked()
    assert site.resize_private_aggregate("mine", 2)["hosts"] == ["h1", "h2"]
    assert select(site, "public")["host"] == "h0"
    site.release("on-h1")
    assert site.release_hosts("mine", ["h1"])["hosts"] == ["h2"]
    site.release("on-h2")
    assert site.release_hosts("mine")["state"] == "ended"
    assert "mine" not in [one["name"] for one in site.list_aggregates()]
    assert select(site, force_hosts=["h2"])


def test_it_has_its_own_stack_which_no_prune_or_rollback_takes(site):
    site.resize_private_aggregate("mine", 2)
    site.create_stack("pack", {"weighers": {"CPUWeigher": -1}})
    assert site.update_private_aggregate("mine", "pack")["stack"] == "pack"
    site.apply({"aggregates": {"gpu": governed("h*")}}, prune=True)
    site.rollback_policy(1)
    assert hosts_of(site.select_destinations(ask(project_id="ml", count=3))) == ["h0"] * 3
    with pytest.raises(errors.Conflict, match="still in use, by mine"):
        site.delete_stack("pack")
    assert "mine" not in site.export()["aggregates"]


def test_an_edit_can_set_its_stack_and_nothing_else(site):
    site.apply({"stacks": {"own": {}}, "aggregates": {"mine": {"stack": "own"}}})
    site.update_aggregate("mine", {"stack": "gpu-packing"})
    for edit in (
        lambda: site.add_aggregate_hosts("mine", ["h1"]),
        lambda: site.remove_aggregate_hosts("mine", ["h0"]),
        lambda: site.update_aggregate("mine", {"accepts": {"projects": ["*"]}}),
        lambda: site.delete_aggregate("mine"),
    ):
        with pytest.raises(errors.InvalidPolicy, match="private"):
            edit()
    (mine,) = site.list_private_aggregates()
    assert (mine["hosts"], mine["stack"]) == (["h0"], "gpu-packing")


def test_a_name_is_taken_once_and_a_repeat_is_harmless(site):
    assert site.allocate_hosts("mine", "ml", 1, "gpu")["hosts"] == ["h0"]
    for name, project in (("mine", "other"), ("ssd", "ml"), ("default", "ml")):
        with pytest.raises(errors.Conflict, match="exists already"):
            site.allocate_hosts(name, project, 1, "gpu")


def test_for_a_period():
    site = Site()
    assert site.allocate_hosts("mine", "ml", 1, start="+1h", duration="1h")["state"] == "reserved"
    refusal(site, ask(project_id="ml"))
    site.lease("before", "now", 60)
    site.until(60)
    site.lease("after", 120, 60)
    assert start(site, "u", gpus=1, project_id="ml")["aggregate"] == "mine"
    (lease,) = (one["lease_id"] for one in site.list_private_aggregates())
    assert select(site, "named", lease=lease)["aggregate"] == "mine"
    site.until(125)
    assert (site.list_private_aggregates(), site.get_lease(lease)["overstaying"]) == ([], ["u"])
    site.release("u")
    assert site.window("after") == ("active", 125, 180)


def test_an_empty_host_that_fails_is_replaced(site):
    site.disable_host("h0", "repair")
    assert site.list_private_aggregates()[0]["hosts"] == ["h1"]
    site.delete_host("h1", release_claims=True)
    assert select(site, project_id="ml", aggregate="mine")["host"] == "h2"


def test_a_tenant_manages_only_its_own(connect, sqlite_ledger):
    operator, tenant = connect(sqlite_ledger), connect(sqlite_ledger, context=TENANT)
    operator.apply({"hosts": [host("a"), host("b")]})
    operator.allocate_hosts("theirs", "other", 1)
    tenant.allocate_hosts("ours", "ml", 1)
    tenant.update_private_aggregate("ours", "gpu-packing")
    assert [one["name"] for one in tenant.list_private_aggregates()] == ["ours@ml"]
    with pytest.raises(errors.Forbidden):
        tenant.allocate_hosts("x", "other", 1)
    for unseen in (
        lambda: tenant.release_hosts("theirs"),
        lambda: tenant.resize_private_aggregate("theirs", 2),
        lambda: tenant.update_private_aggregate("theirs", "default"),
    ):
        with pytest.raises(errors.NotFound):
            unseen()
    assert [entry["summary"] for entry in operator.list_policy_versions(limit=2)] == [
        "update_private_aggregate: private.ours@ml",
        "private.ours@ml",
    ]


def test_the_commands(run, as_json, connect, tmp_path):
    hosts = (
        '{"hosts": [{"name": "a", "traits": ["X"]}, {"name": "b", "traits": ["X"]}, {"name": "c"}]}'
    )
    (tmp_path / "fleet.json").write_text(hosts)
    run("apply", "fleet.json")
    as_json("private", "allocate", "mine", "--project", "ml", "--count", "1", "--trait", "X")
    assert as_json("private", "resize", "mine", "--count=2")["hosts"] == ["a", "b"]
    assert [as_json("private", "show", "mine")] == as_json("private", "list")
    as_json("private", "set", "mine", "--stack", "gpu-packing")
    as_json("private", "release", "mine", "a")
    assert [(r["hosts"], r["stack"]) for r in as_json("private", "list")] == [
        (["b"], "gpu-packing")
    ]
    assert as_json("private", "release", "mine")["state"] == "ended"


def test_an_extension_heeds_what_its_instances_have_of_pools():
    pool = {"name": "ceph", "inventory": {"DISK_GB": 100}, "shares_with": ["default"]}
    site, disk = Site([host("a"), host("b"), pool]), {"flavor": {"vcpus": 1, "root_gb": 70}}
    mine = site.allocate_hosts("mine", "ml", 1, duration="1h")
    site.select_destinations(disk | {"project_id": "ml"})
    site.create_lease(disk, "+2h", "1h")
    site.update_capabilities(host(mine["hosts"][0], used={"VCPU": 1}))
    site.extend_lease(mine["lease_id"], "1h")
    with pytest.raises(errors.NoValidHost, match="its room is in use"):
        site.extend_lease(mine["lease_id"], "1m")


def test_its_instances_leave_it_only_when_they_are_sent_away(site):
    start(site, "u", project_id="ml")
    assert site.drain_host("h0")["instances"][0]["fits_on"] is None
    assert site.begin_move("u", {"aggregate": "gpu"})["aggregate"] == "gpu"
