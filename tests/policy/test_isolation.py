"""A host that is kept for some instances stays so, by every route and stack."""

import pytest

from scheduler import Simulation, errors
from tests.support.shapes import (
    TENANT,
    ask,
    governed,
    host,
    hosts_of,
    passing,
    refusal,
    select,
    start,
)

WINDOWS = {"image": {"id": "win", "properties": {"os_distro": "windows"}}}
LINUX = {"image": {"id": "deb", "properties": {"os_distro": "debian"}}}
ISOLATED = {"name": "IsolatedHostsFilter", "isolated_hosts": "vault", "isolated_images": "win"}


def kept(**keys):
    return {"aggregates": {"kept": {"hosts": ["vault"], **keys}}}


#: Each way to keep the host `vault`, with what an insider's request has.
WAYS = {
    "tenant": (kept(metadata={"filter_tenant_id": "bank"}), {"project_id": "bank"}),
    "tenant key": (kept(metadata={"filter_tenant_id_2": "x,bank"}), {"project_id": "bank"}),
    "accepts": (kept(accepts={"projects": "ban*"}), {"project_id": "bank"}),
    "flavor": (kept(metadata={"instance_type": "big"}), {"flavor": {"name": "big", "vcpus": 1}}),
    "image property": (kept(metadata={"os_distro": "windows"}), WINDOWS),
    "image": ({"stacks": {"elsewhere": {"filters": [ISOLATED]}}}, WINDOWS),
    "image by pattern": (
        {"stacks": {"elsewhere": {"filters": [ISOLATED | {"isolated_hosts": "va*"}]}}},
        WINDOWS,
    ),
    "trait": (
        kept(metadata={"trait:CUSTOM_LICENSED": "required"}),
        {"flavor": {"vcpus": 1, "extra_specs": {"trait:CUSTOM_LICENSED": "required"}}},
    ),
}
OUTSIDER = LINUX | {"project_id": "web"}


def fleet():
    """Every stack that weighs memory would choose `vault`."""
    hosts = [host("vault", ram=10**6, traits=["CUSTOM_LICENSED"]), host("open", vcpus=1)]
    return {"hosts": hosts, "stacks": {"bare": {}}, "aggregates": {"label": {"hosts": "*"}}}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.mark.parametrize("stack", ["default", "gpu-packing", "bare"])
def test_no_route_leads_an_outsider_to_a_kept_host(way, stack):
    keeping, insider = way
    cloud = Simulation(fleet())
    cloud.apply({"aggregates": {"all": governed("*", stack=stack)}})
    cloud.apply(keeping)
    assert start(cloud, "first", **OUTSIDER)["alternates"] == []
    for route in (
        {},
        {"aggregate": "all"},
        {"aggregate": "label"},
        {"force_hosts": ["vault"]},
        {"hints": {"stack": "bare"}},
        {"hints": {"filters": []}},
    ):
        request = ask(**OUTSIDER | route)
        assert "vault" not in str(refusal(cloud, request))
        with pytest.raises(errors.NoValidHost):
            cloud.create_lease(request, "+1h", "1h")
    for attempt in (
        lambda: cloud.claim_alternate("first", "vault"),
        lambda: cloud.begin_move("first"),
        lambda: cloud.begin_move("first", {"force_hosts": ["vault"]}),
    ):
        with pytest.raises(errors.NoValidHost):
            attempt()
    assert cloud.drain_host("open")["instances"][0]["fits_on"] is None
    assert select(cloud, **insider)["host"] == "vault"


def test_it_is_kept_whether_the_policy_or_the_report_comes_first(way):
    keeping, _ = way
    cloud = Simulation(keeping)
    for report in fleet()["hosts"]:
        cloud.update_capabilities(report)
    assert passing(cloud, ask(**OUTSIDER)) == ["open"]


def test_it_is_still_kept_when_it_returns_after_being_deleted(way):
    cloud = Simulation(fleet())
    cloud.apply(way[0])
    cloud.delete_host("vault")
    cloud.update_capabilities(fleet()["hosts"][0])
    assert passing(cloud, ask(**OUTSIDER)) == ["open"]


@pytest.mark.parametrize("name", ["tenant", "accepts", "flavor", "image", "trait"])
def test_an_outsider_cannot_have_it_whole(name):
    cloud = Simulation(fleet())
    cloud.apply({"aggregates": {"all": governed("*")}})
    cloud.apply(WAYS[name][0])
    with pytest.raises(errors.NoValidHost):
        cloud.allocate_hosts("ours", "web", 2)
    assert cloud.allocate_hosts("ours", "web", 1)["hosts"] == ["open"]


@pytest.mark.parametrize("start_at", ["now", "+1h"])
def test_a_lease_leaves_a_host_that_is_kept_for_others_later(way, start_at):
    cloud = Simulation(fleet())
    assert hosts_of(cloud.create_lease(ask(**OUTSIDER), start_at, "2h", id="l")) == ["vault"]
    cloud.apply(way[0])
    assert hosts_of(cloud.get_lease("l")) == ["open"]
    cloud.advance(3600)
    assert hosts_of(cloud.select_destinations({"lease": "l"})) == ["open"]


def test_a_lease_with_nowhere_else_to_go_starts_nothing_there():
    cloud = Simulation(fleet())
    cloud.create_lease(ask(vcpus=2, **OUTSIDER), "now", "2h", id="l")
    cloud.apply(WAYS["tenant"][0])
    assert "kept for other projects" in cloud.get_lease("l")["at_risk"]
    assert "kept for other projects" in str(refusal(cloud, {"lease": "l"}))


def test_two_teams_may_share_a_host_by_both_naming_it():
    teams = {name: {"hosts": "vault", "accepts": {"projects": name}} for name in ("a", "b")}
    cloud = Simulation(fleet() | {"aggregates": teams | {"all": governed("*")}})
    reach = {name: "vault" in passing(cloud, ask(project_id=name)) for name in ("a", "b", "c")}
    assert reach == {"a": True, "b": True, "c": False}
    assert cloud.explain(ask(project_id="c"))["rejected"]["vault"]["why"] == "is kept for a, b"


def test_lists_of_isolated_hosts_add_up():
    lists = [ISOLATED, ISOLATED | {"isolated_hosts": "open"}]
    cloud = Simulation(
        fleet() | {"stacks": {str(n): {"filters": [f]} for n, f in enumerate(lists)}}
    )
    assert (passing(cloud, ask(**WINDOWS)), passing(cloud, ask(**LINUX))) == (["open", "vault"], [])
    refusal(cloud, ask(hints={"filters": [ISOLATED]}), errors.InvalidRequest)
    with pytest.raises(errors.InvalidPolicy, match="isolated_host: unknown key"):
        cloud.create_stack("slip", {"filters": [{"name": ISOLATED["name"], "isolated_host": "a"}]})


@pytest.mark.parametrize(
    ("lines", "line", "cause"),
    [
        ("accepts:\n      projects:\n        # - bank", 5, "projects: is blank"),
        ("accepts:\n      flavors:\n        # - big", 5, "flavors: is blank"),
        ("accepts:\n      extra_specs:\n        # gpus: 1", 5, "extra_specs: is blank"),
        ("accepts:\n      # projects: [bank]", 4, "accepts: is blank"),
        ("metadata:\n      filter_tenant_id:", 5, "must be text"),
        ("metadata:\n      filter_tenants_id: bank", 5, "did you mean 'filter_tenant_id'"),
        ("metadata:\n      filter-tenant-id: bank", 5, "did you mean 'filter_tenant_id'"),
        ("metadata:\n      filter_project_id: bank", 5, "did you mean 'filter_tenant_id'"),
        ("metadata:\n      tenant_id: bank", 5, "did you mean 'filter_tenant_id'"),
        ("metadata:\n      traits:CUSTOM_A: required", 5, "did you mean 'trait:CUSTOM_A'"),
        ("metadata:\n      trait:CUSTOM_A: Required", 5, "with the value 'required'"),
        ("accepts:\n      projects: ['*', '!web']", 4, "excepts only hosts"),
        ("metadata:\n      Instance_Type: big", 5, "did you mean 'instance_type'"),
    ],
)
def test_a_slip_that_would_open_a_host_is_an_error_with_its_line(run, tmp_path, lines, line, cause):
    (tmp_path / "f.yaml").write_text(f"aggregates:\n  kept:\n    hosts: [vault]\n    {lines}\n")
    status, _, said = run("apply", "f.yaml")
    assert status == 2
    assert f"f.yaml: line {line}: " in said and cause in said


METAL = {
    "hosts": [host("node-1"), host("kvm", vcpus=2)],
    "stacks": {"metal": {"driver": "baremetal"}},
    "flavors": {"bm.small": {"vcpus": 1}},
}


def test_a_flavor_for_bare_metal_never_lands_on_a_shared_host():
    metal = governed("node-*", stack="metal", accepts={"flavors": "bm.*"})
    cloud = Simulation(METAL | {"aggregates": {"metal": metal}})
    request = {"flavor": "bm.small"}
    assert hosts_of(cloud.select_destinations(request)) == ["node-1"]
    assert "1 in use" in str(refusal(cloud, request))
    mixed = {"instances": [{"flavor": "bm.small"}, {"flavor": {"vcpus": 1}}]}
    assert "a flavor for bare metal" in str(refusal(cloud, mixed))
    cloud.delete_host("node-1", release_claims=True)
    assert "a flavor for bare metal" in str(refusal(cloud, request))
    assert hosts_of(cloud.select_destinations(request | {"aggregate": "default"})) == ["kvm"]


def test_nor_does_it_for_a_project_that_may_not_have_the_metal():
    metal = governed("node-*", stack="metal", accepts={"flavors": "bm.*", "projects": "bank"})
    cloud = Simulation(METAL | {"aggregates": {"metal": metal}})
    request = {"flavor": "bm.small", "project_id": "web"}
    assert "a flavor for bare metal" in str(refusal(cloud, request))


def test_only_an_operator_shares_a_node_among_instances():
    cloud = Simulation(METAL | {"aggregates": {"metal": governed("node-*", stack="metal")}})
    tenant = cloud.acting_as(TENANT)
    with pytest.raises(errors.NoValidHost, match="several instances on one bare-metal node"):
        tenant.allocate_hosts("own", "ml", 1, aggregate="metal", stack="default")
    name = tenant.allocate_hosts("own", "ml", 1, aggregate="metal")["name"]
    with pytest.raises(errors.InvalidRequest, match="several instances on one bare-metal node"):
        tenant.update_private_aggregate("own", "default")
    assert cloud.update_private_aggregate(name, "default")["stack"] == "default"


@pytest.mark.parametrize("name", ["flavor", "image", "image by pattern", "trait"])
def test_an_edit_that_stops_keeping_a_host_says_so(name):
    cloud = Simulation(fleet())
    cloud.apply(WAYS[name][0])
    said = cloud.apply({"aggregates": {"kept": {}}, "stacks": {"elsewhere": {}}})["warnings"]
    assert "no longer kept for some flavors or images: vault" in said


def test_only_a_request_that_asks_for_one_takes_a_whole_node():
    cloud = Simulation(METAL | {"aggregates": {"metal": governed("node-*", stack="metal")}})
    select(cloud, vcpus=2)
    refusal(cloud, ask())
    with pytest.raises(errors.NoValidHost):
        cloud.create_lease(ask(), "now", "1h")
    assert start(cloud, "forced", force_hosts=["node-1"])["host"] == "node-1"
    cloud.update_capabilities(host("node-2"))
    assert cloud.begin_move("forced")["host"] == "node-2"


def test_a_teams_hosts_stay_kept_when_their_owner_renames_the_aggregate():
    cloud = Simulation(fleet())
    cloud.mirror_aggregates({"old": {"hosts": ["vault"]}})
    cloud.update_aggregate("old", {"accepts": {"projects": "bank"}})
    cloud.mirror_aggregates({"new": {"hosts": ["vault"], "stack": "default"}})
    assert passing(cloud, ask(aggregate="new", **OUTSIDER)) == []
    cloud.delete_aggregate("old")
    assert passing(cloud, ask(aggregate="new", **OUTSIDER)) == ["vault"]
