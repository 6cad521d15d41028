import pytest
import yaml

from scheduler import Simulation
from tests.support.cloud import write_config
from tests.support.console import follow
from tests.support.nova.desk import configure
from tests.support.nova.imitation import PASSWORD


def flavor(name, **specs):
    sizes = {"vcpus": 2, "ram": 512, "disk": 1, "OS-FLV-EXT-DATA:ephemeral": 0, "swap": ""}
    return {"id": name, "name": name, **sizes, "extra_specs": specs}


@pytest.fixture
def check(nodes, run, tmp_path):
    def check(nova_conf=None, **options):
        status, fleet, remarks = run(
            "nova", "--check", f"--config-file={configure(nodes, tmp_path, nova_conf, options)}"
        )
        return status, yaml.safe_load(fleet), remarks

    return check


def test_the_fleet_file_has_what_nova_conf_and_the_cloud_have(nodes, check):
    nodes.page_size = 1
    nodes.flavors = [flavor("small"), flavor("gpu", **{"resources:PGPU": "1"})]
    nodes.add_aggregate("rack", ["cmp2"], {"scheduler:stack": "gpu-packing"})
    options = {
        "enabled_filters": "ComputeFilter,NumInstancesFilter",
        "max_instances_per_host": 7,
        "ram_weight_multiplier": -2,
    }
    status, fleet, remarks = check({"filter_scheduler": options})
    assert (status, "obstacle" in remarks) == (0, False)
    simulation = Simulation(fleet)
    stack = simulation.get_stack("default")
    assert stack["filters"] == [
        "ComputeFilter",
        {"name": "NumInstancesFilter", "max_instances_per_host": 7},
    ]
    assert (stack["weighers"]["RAMWeigher"], stack["weighers"]["IoOpsWeigher"]) == (-2, -1)
    assert simulation.get_aggregate("rack")["stack"] == "gpu-packing"
    assert simulation.get_flavor("gpu")["extra_specs"] == {"resources:PGPU": "1"}
    assert "left out: weighers.BuildFailureWeigher" in remarks
    assert all(call.startswith(("GET", "POST /identity")) for call in nodes.calls)


@pytest.mark.parametrize(
    ("specs", "words"),
    [
        ({"hw:numa_nodes": "2"}, "numa_topology"),
        ({"hw:cpu_policy": "dedicated"}, "numa_topology"),
        ({"hw:mem_page_size": "large"}, "numa_topology"),
        ({"resources:PCPU": "2"}, "numa_topology"),
        ({"pci_passthrough:alias": "gpu:1"}, "pci_requests"),
        ({"trait:CUSTOM_A": "maybe"}, "flavor.extra_specs.trait:CUSTOM_A"),
    ],
)
def test_a_flavor_that_would_be_refused_is_named(nodes, check, specs, words):
    nodes.flavors = [flavor("odd", **specs), flavor("shared", **{"hw:cpu_policy": "shared"})]
    status, fleet, remarks = check()
    assert (status, list(fleet["flavors"])) == (1, ["shared"])
    assert f"obstacle: flavor 'odd' would be refused: {words}" in remarks


def test_what_is_waived_or_merely_full_is_no_obstacle(nodes, check):
    nodes.flavors = [
        flavor("numa", **{"hw:numa_nodes": "2"}),
        flavor("huge", **{"resources:VCPU": "99"}),
    ]
    nodes.add_aggregate("rack", [], {"scheduler:stack": "mine"})
    status, _, remarks = check(waive="numa_topology")
    assert status == 0
    assert "note: flavor 'huge' fits no host now" in remarks
    assert "note: aggregate 'rack' names the stack 'mine'" in remarks


@pytest.mark.parametrize(
    ("nova_conf", "words"),
    [
        ({"filter_scheduler": {"enabled_filters": "NUMATopologyFilter"}}, "NUMATopologyFilter"),
        ({"filter_scheduler": {"enabled_filters": "BlazarFilter"}}, "BlazarFilter"),
        ({"filter_scheduler": {"enabled_filters": "IoOpsFilter"}}, "num_io_ops"),
        ({"scheduler": {"query_placement_for_routed_network_aggregates": True}}, "routed_networks"),
    ],
)
def test_what_nova_conf_asks_for_in_vain_is_named(check, nova_conf, words):
    status, _, remarks = check(nova_conf)
    assert status == 1
    assert [line for line in remarks.splitlines() if line.startswith("obstacle") and words in line]


def test_a_filter_whose_work_is_waived_is_no_obstacle(check):
    options = {"filter_scheduler": {"enabled_filters": "NUMATopologyFilter,PciPassthroughFilter"}}
    assert check(options, waive="numa_topology,pci_requests")[0] == 0


def test_an_aggregates_properties_are_reviewed(nodes, check):
    nodes.add_aggregate("acme", ["cmp1"], {"filter_tenant_id": "acme", "scheduler:cell": "one"})
    _, _, remarks = check()
    assert "note: aggregate 'acme': its filter_tenant_id keeps others out" in remarks
    assert "obstacle: aggregate 'acme': scheduler:cell must be a UUID" in remarks


def test_credentials_of_its_own_outrank_novas(nodes, run, tmp_path):
    wrong = write_config(tmp_path / "nova.conf", placement=nodes.credentials() | {"password": "x"})
    own = {
        "placement": nodes.credentials(),
        "nova": nodes.credentials() | {"config_files": wrong, "timeout": 9},
    }
    status, _, remarks = run(
        "nova", "--check", f"--config-file={write_config(tmp_path / 'own', **own)}"
    )
    assert (status, "warning" in remarks) == (0, False)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"password": "wrong"}, "Unavailable: Placement cannot be used"),
        ({"auth_type": "telepathy"}, "InvalidConfig: [placement]: The plugin telepathy"),
        ({"auth_type": ""}, "InvalidConfig: [placement] has no auth_type"),
        ({"auth_url": ""}, "auth_url"),
        ({"password": f"${PASSWORD}"}, "write it as $$"),
    ],
)
def test_bad_credentials_are_named_and_not_shown(nodes, run, tmp_path, change, words):
    given = {key: value for key, value in (nodes.credentials() | change).items() if value}
    own = write_config(tmp_path / "own.conf", placement=given)
    status, _, errors = run("nova", "--check", f"--config-file={own}")
    assert status == (4 if words.startswith("Unavailable") else 2)
    assert words in errors
    assert PASSWORD not in errors


def test_a_missing_nova_conf_is_named(run, tmp_path):
    own = write_config(tmp_path / "own.conf", nova={"config_files": tmp_path / "absent.conf"})
    status, _, errors = run("nova", "--check", f"--config-file={own}")
    assert status == 2
    assert "[nova] config_files" in errors
    assert "absent.conf" in errors


def test_the_command_of_the_docs(nodes, run, tmp_path):
    nodes.flavors = [
        flavor("pinned", **{"hw:cpu_policy": "dedicated"}),
        flavor("huge") | {"vcpus": 5000},
    ]
    option = f"--check --config-file={configure(nodes, tmp_path, None, {})}"
    follow(run, "docs/nova.md", changes=[("--check", option)])
    assert run("apply", "fleet.yaml")[0] == 0
