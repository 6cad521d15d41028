"""Devices that are asked for are given, and other instances keep off their hosts."""

import pytest

from scheduler import Simulation, errors
from tests.support.shapes import ask, governed, host, hosts_of, passing, refusal, select, start

ALIAS = "pci_passthrough:alias"
ALIASES = {
    "h100": {"resource_class": "PGPU", "traits": ["CUSTOM_H100"]},
    "older": {"resource_class": "PGPU", "traits": "!CUSTOM_H100"},
    "nic": {"resource_class": "CUSTOM_NIC"},
}


def card(name, model):
    return {"name": name, "inventory": {"PGPU": 1}, "traits": [f"CUSTOM_{model}"]}


def socket(name, *cards):
    return {"name": name, "inventory": {"VCPU": 8, "MEMORY_MB": 8192}, "children": list(cards)}


def server(name):
    sockets = [
        socket("n0", card("h0", "H100"), card("h1", "H100"), card("a0", "A100")),
        socket("n1", card("h2", "H100"), card("a1", "A100")),
    ]
    return {"name": name, "inventory": {"CUSTOM_NIC": 1}, "children": sockets}


def devices(selection):
    found = (path for path, some in selection["allocations"].items() if "PGPU" in some)
    return sorted(path.rpartition("/")[2] for path in found)


def models(selection):
    return "".join(name[0] for name in devices(selection))


@pytest.fixture
def cloud():
    return Simulation({"hosts": [server("s1"), host("cpu")], "pci_aliases": ALIASES})


@pytest.mark.parametrize(
    ("spec", "given"),
    [("h100:1", "h"), ("h100:3", "hhh"), ("older:2", "aa"), (" h100 : 1, older:1,h100:1", "ahh")],
)
def test_an_alias_claims_its_class_from_providers_with_its_traits(cloud, spec, given):
    answer = cloud.select_destinations(ask(specs={ALIAS: spec}))
    assert (models(answer["selections"][0]), answer["warnings"]) == (given, [])


def test_no_other_model_makes_up_the_number(cloud):
    refusal(cloud, ask(specs={ALIAS: "h100:4"}))
    assert select(cloud, specs={ALIAS: "h100:3,nic:1"})["allocations"]["s1"] == {"CUSTOM_NIC": 1}
    refusal(cloud, ask(specs={ALIAS: "h100:1"}))
    assert models(select(cloud, gpus=1, specs={ALIAS: "older:1"})) == "aa"


def test_an_aliass_devices_follow_numa_nodes(cloud):
    refusal(cloud, ask(specs={ALIAS: "h100:3", "hw:numa_nodes": 1}))
    assert "h2" in devices(select(cloud, vcpus=2, specs={ALIAS: "h100:2", "hw:numa_nodes": 2}))


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ({ALIAS: "h10:1"}, "no PCI alias is named 'h10'; did you mean 'h100'"),
        ({ALIAS: "h100"}, "must be like h100:2"),
        ({ALIAS: "h100:0.5"}, "must be like h100:2"),
        ({"pci_passthrough:aliases": "h100:1"}, "nothing gives what"),
        ({"accel:device_profile": "fpga"}, "nothing gives what"),
        ({"Resources:PGPU": "1"}, "nothing gives what"),
        ({"capability:gpu_model": "H100"}, "nothing gives what"),
        ({"pci_passthrough_alias": "h100:1"}, "nothing gives what"),
        ({"gpu": "1"}, "did you mean 'gpus'"),
        ({"GPUs": "1"}, "did you mean 'gpus'"),
        ({"resource:PGPU": "1"}, "nothing gives what"),
    ],
)
def test_a_device_that_cannot_be_given_is_an_error(cloud, specs, cause):
    assert cause in str(refusal(cloud, ask(specs=specs), errors.InvalidRequest))
    with pytest.raises(errors.InvalidRequest, match=cause):
        cloud.create_lease(ask(specs=specs), "+1h", "1h")
    assert cloud.list_claims() == []


@pytest.mark.parametrize("specs", [{ALIAS: "h100:1"}, {"gpus": 1}])
def test_a_query_cannot_drop_a_flavors_devices(cloud, specs):
    refusal(cloud, ask(specs=specs, query="resources=VCPU:1"), errors.InvalidRequest)


def test_nor_an_aliass_traits(cloud):
    request = ask(specs={ALIAS: "h100:1"}, query="resources=PGPU:1")
    assert "a query would replace" in str(refusal(cloud, request, errors.InvalidRequest))


def test_an_instance_whose_spec_is_no_longer_read_can_still_migrate():
    accepts = {"extra_specs": {"hw:pmem": "*"}}
    cloud = Simulation({"hosts": [host("a"), host("b")]})
    cloud.apply({"aggregates": {"default": {"accepts": accepts}}})
    first = start(cloud, "u", specs={"hw:pmem": "4GB"})
    cloud.apply({"aggregates": {"default": {}}})
    assert cloud.begin_move("u")["host"] != first["host"]
    refusal(cloud, ask(specs={"hw:pmem": "4GB"}), errors.InvalidRequest)


def test_an_images_required_trait_is_given():
    hosts = [host("plain", ram=10**6), host("tpm", traits=["CUSTOM_TPM"])]
    label = {"hosts": "tpm", "metadata": {"trait:CUSTOM_TPM": "required"}}
    cloud = Simulation({"hosts": hosts, "aggregates": {"tpm": label}})
    assert passing(cloud, ask(image={"properties": {"trait:CUSTOM_TPM": "required"}})) == ["tpm"]


def test_a_caller_cannot_define_an_alias(cloud):
    own = {"h100": {"resource_class": "VCPU"}}
    assert models(select(cloud, specs={ALIAS: "h100:1"}, pci_aliases=own)) == "h"


def test_aliases_are_a_part_of_the_policy(cloud):
    flavors = {"g": {"extra_specs": {ALIAS: "h100:1"}}}
    assert cloud.apply({"flavors": flavors})["warnings"] == []
    assert cloud.apply(cloud.export())["changed"] is None
    (warning,) = cloud.apply({"flavors": flavors}, prune=True)["warnings"]
    assert warning.startswith("requests for the flavor 'g' will be refused")
    assert [one["path"] for one in cloud.diff_policy()] == [
        f"pci_aliases.{n}" for n in sorted(ALIASES)
    ]
    refusal(cloud, {"flavor": "g"}, errors.InvalidRequest)
    cloud.rollback_policy(2)
    assert models(cloud.select_destinations({"flavor": "g"})["selections"][0]) == "h"


def test_a_lease_and_a_migration_keep_the_alias_as_it_was(cloud):
    start(cloud, "vm", specs={ALIAS: "h100:1"})
    cloud.create_lease(ask(specs={ALIAS: "h100:1"}), "+1h", "1h", id="l")
    cloud.apply({"hosts": [server("s2")], "pci_aliases": {"h100": ALIASES["older"]}})
    assert models(cloud.begin_move("vm")) == "h"
    cloud.advance(3600)
    assert models(cloud.select_destinations({"lease": "l"})["selections"][0]) == "h"


def test_a_scoped_spec_is_met_in_every_stack():
    fleet = {
        "hosts": [host("a", capabilities={"driver": 550}), host("b"), host("c")],
        "aggregates": {"fast": {"hosts": "b", "metadata": {"ssd": "true"}}},
        "stacks": {"default": {}},
    }
    cloud = Simulation(fleet)
    assert passing(cloud, ask(specs={"capabilities:driver": "550"})) == ["a"]
    assert passing(cloud, ask(specs={"aggregate_instance_extra_specs:ssd": "true"})) == ["b"]


BIG = host("gpu", gpus=8, vcpus=224, ram=2_000_000)
SMALL = [host(f"cpu-{n}", vcpus=14) for n in range(2)]


@pytest.mark.parametrize("stack", ["default", "gpu-packing"])
@pytest.mark.parametrize(
    "aggregates",
    [
        lambda stack: {"default": {"stack": stack}},
        lambda stack: {"team": governed("gpu", stack=stack, accepts={"projects": "ml"})},
        lambda stack: {"team": governed("gpu", "cpu-0", stack=stack, accepts={"projects": "ml"})},
        lambda stack: {"default": {"stack": stack}, "later": governed("cpu-*", stack=stack)},
    ],
    ids=["one aggregate", "a team's", "a team's mixed", "a later one"],
)
def test_plain_instances_take_hosts_with_devices_last(stack, aggregates):
    cloud = Simulation({"hosts": [BIG, *SMALL], "aggregates": aggregates(stack)})
    chosen = [select(cloud, project_id="ml")["host"] for _ in range(29)]
    assert "gpu" not in chosen[:28] and chosen[28] == "gpu"


def test_so_they_do_a_projects_private_hosts():
    cloud = Simulation({"hosts": [BIG, *SMALL]})
    cloud.allocate_hosts("own", "ml", 1, capabilities={"gpus": ">= 1"})
    assert "gpu" not in hosts_of(cloud.create_lease(ask(project_id="ml"), "now", 1))
    assert "gpu" not in hosts_of(cloud.select_destinations(ask(project_id="ml", count=27)))
    assert select(cloud, gpus=1, project_id="ml")["host"] == "gpu"
    assert select(cloud, project_id="ml", aggregate="own")["host"] == "gpu"


@pytest.mark.parametrize("device", ["VGPU", "CUSTOM_MIG_1G_10GB", "CUSTOM_TPU"])
def test_any_device_is_spared_but_no_entitlement(device):
    def having(name, *classes):
        return {
            "name": name,
            "inventory": {"VCPU": 8, "MEMORY_MB": 2048} | dict.fromkeys(classes, 1),
        }

    usual = having("usual", "CUSTOM_CPU_UNITS", "NET_BW_EGR_KILOBIT_PER_SEC")
    cloud = Simulation({"hosts": [having("special", device), usual, host("small", ram=1024)]})
    ranked = [one["host"] for one in cloud.explain(ask())["ranked"]]
    assert ranked == ["usual", "small", "special"]


def test_asking_for_another_device_does_not_open_the_gpu_hosts():
    def with_disks(one):
        return one | {"inventory": one["inventory"] | {"CUSTOM_NVME": 2}}

    cloud = Simulation({"hosts": [with_disks(BIG), with_disks(host("small", ram=2048))]})
    assert select(cloud, specs={"resources:CUSTOM_NVME": 1})["host"] == "small"


def test_whole_hosts_have_devices_only_if_they_must():
    for_gpus = governed("gpu", accepts={"extra_specs": {"gpus": "*"}})
    cloud = Simulation({"hosts": [BIG, host("cpu")], "aggregates": {"gpu": for_gpus}})
    assert [cloud.allocate_hosts(name, "ml", 1)["hosts"] for name in "ab"] == [["cpu"], ["gpu"]]


def test_asking_for_no_gpus_is_not_asking_for_gpus():
    only_gpus = governed("gpu", accepts={"extra_specs": {"gpus": "*"}})
    cloud = Simulation({"hosts": [BIG], "aggregates": {"gpu": only_gpus}})
    assert "does not accept a flavor without gpus" in str(refusal(cloud, ask(gpus=0)))
