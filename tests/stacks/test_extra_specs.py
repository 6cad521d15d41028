import pytest

from scheduler import Simulation, errors
from tests.support.shapes import ask, free, host, passing, select, start

FERMI = {"cpu_arch": "x86_64", "gpu_arch": "fermi", "hypervisor_type": "LXC"}
WANTS_FERMI = {key: f"s== {value}" for key, value in FERMI.items()}


def matches(value, spec):
    simulation = Simulation({"hosts": [host("h", capabilities={"key": value})]})
    return passing(simulation, ask(specs={"key": spec})) == ["h"]


@pytest.mark.parametrize("counts_down", [False, True])
def test_two_are_placed_the_third_is_refused_and_a_release_frees_one(counts_down):
    simulation = Simulation()
    simulation.update_capabilities(host("h", capabilities=FERMI | {"gpus": 2}))
    for left, uuid in [(1, "u1"), (0, "u2")]:
        start(simulation, uuid, gpus=1, specs=WANTS_FERMI)
        if counts_down:
            simulation.update_capabilities(host("h", capabilities=FERMI | {"gpus": left}))
        assert simulation.get_host("h")["capabilities"]["gpus"] == left
    with pytest.raises(errors.NoValidHost, match="short of PGPU"):
        select(simulation, "u3", gpus=1, specs=WANTS_FERMI)
    simulation.release("u1")
    assert select(simulation, "u3", gpus=1, specs=WANTS_FERMI)["host"] == "h"
    assert free(simulation, "h") == 0


def test_all_four_keys_count():
    right = FERMI | {"gpus": 2}
    wrong = [host(key, capabilities=right | {key: 0}) for key in right]
    simulation = Simulation({"hosts": [host("right", capabilities=right), *wrong]})
    assert passing(simulation, ask(gpus=1, specs=WANTS_FERMI)) == ["right"]


@pytest.mark.parametrize(
    ("spec", "yes", "no"),
    [
        ("s== Tesla T4", "Tesla T4", "Tesla"),
        ("<or> Tesla T4 <or> A10", "Tesla T4", "Tesla"),
        ("<or> Tesla T4 <or> A10", "A10", "T4"),
        (">=1", 1, 0),
        ("> 1", 2, 1),
        ("<2", "1.5", 2),
        ("s==fermi", "fermi", "kepler"),
        ("<in> fast ssd", "very fast ssd", "fast hdd"),
        ("<none>", "<none>", "none"),
        ("true", True, False),
        ("s!= True", False, True),
    ],
)
def test_specs_match_as_written(spec, yes, no):
    assert matches(yes, spec)
    assert not matches(no, spec)


def test_a_number_against_text_fails_that_host_with_the_reason():
    hosts = [host("text", capabilities={"arch": "fermi"}), host("number", capabilities={"arch": 2})]
    explanation = Simulation({"hosts": hosts}).explain(ask(specs={"arch": ">= 1"}))
    assert [entry["host"] for entry in explanation["ranked"]] == ["number"]
    assert explanation["rejected"]["text"] == {
        "by": "ComputeCapabilitiesFilter",
        "why": "arch is 'fermi', not a number (wanted '>= 1')",
    }


@pytest.mark.parametrize("spec", ["<or>", "<or> a <or>", "s==", ">=", ">= many", "<all-in> "])
def test_an_operator_without_a_usable_value_is_invalid(spec):
    with pytest.raises(errors.InvalidRequest, match=r"extra_specs\.key: .* needs a"):
        matches("a", spec)


def test_an_unscoped_key_counts_once_any_host_reports_it():
    simulation = Simulation({"hosts": [host("plain")]})
    assert passing(simulation, ask(specs={"ssd": "yes"})) == ["plain"]
    assert passing(simulation, ask(specs={"capabilities:ssd": "yes"})) == []
    simulation.update_capabilities(host("fast", capabilities={"ssd": "yes"}))
    assert passing(simulation, ask(specs={"ssd": "yes"})) == ["fast"]
    simulation.update_capabilities(host("fast"))
    assert passing(simulation, ask(specs={"ssd": "yes"})) == ["fast", "plain"]


def test_a_capability_that_keeps_changing_is_always_read_fresh():
    simulation = Simulation()
    for load in range(200):
        simulation.update_capabilities(host("h", capabilities={"load": load}))
        assert bool(passing(simulation, ask(specs={"load": "<= 150"}))) == (load <= 150)


def test_a_nested_capability_may_be_json_text():
    simulation = Simulation({"hosts": [host("h", capabilities={"cpu": '{"vendor": "AMD"}'})]})
    assert passing(simulation, ask(specs={"capabilities:cpu:vendor": "AMD"})) == ["h"]


@pytest.mark.parametrize("key", ["gpus", "capabilities:gpus"])
@pytest.mark.parametrize("spec", [2, "2", "= 2", "== 2", ">= 2", ">=2"])
def test_a_countable_spec_claims_its_amount(key, spec):
    simulation = Simulation({"hosts": [host("h", gpus=3)]})
    assert select(simulation, specs={key: spec})["allocations"]["h"]["PGPU"] == 2


@pytest.mark.parametrize("spec", ["<= 2", "> 1", "s== 2", "many", "1.5", "-1", "<or> 1 <or> 2"])
def test_a_countable_spec_that_is_no_amount_is_invalid(spec):
    with pytest.raises(errors.InvalidRequest, match=r"extra_specs\.gpus"):
        select(Simulation({"hosts": [host("h", gpus=3)]}), specs={"gpus": spec})


def test_operators_choose_what_is_countable():
    fleet = {"hosts": [host("h", capabilities={"fpgas": 1, "gpus": 1})]}
    simulation = Simulation(fleet, countable_capabilities={"fpgas": "FPGA"})
    selection = select(simulation, specs={"fpgas": 1, "gpus": "= 1"})
    assert selection["allocations"] == {"h": {"FPGA": 1, "VCPU": 1, "MEMORY_MB": 1024}}
    assert simulation.get_host("h")["capabilities"] == {"fpgas": 0, "gpus": 1}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (">= 560", ["570.86.15", "570.124.06", "570.5"]),
        ("< 570.100.0", ["550.54.15", "570.86.15", "570.5", "5.15.0-91-generic"]),
        ("> 570.86.15", ["570.124.06"]),
        (">= 570.9", ["570.86.15", "570.124.06"]),
        ("== 570.124.6.0", ["570.124.06"]),
        ("== 5.15", ["5.15.0-91-generic"]),
    ],
)
def test_dotted_versions_compare_part_by_part(spec, expected):
    versions = "550.54.15", "570.86.15", "570.124.06", "570.5", "5.15.0-91-generic", "unknown"
    cloud = Simulation({"hosts": [host(one, capabilities={"driver": one}) for one in versions]})
    assert passing(cloud, ask(specs={"capabilities:driver": spec})) == sorted(expected)
    assert [one["name"] for one in cloud.list_hosts(capabilities={"driver": spec})] == sorted(
        expected
    )


@pytest.mark.parametrize(
    "hints",
    [
        {"filters": [{"name": "NumericCapabilityFilter", "capability": "driver", "min": 560}]},
        {"filters": ["JsonFilter"], "query": [">=", "$driver", 560]},
        {"filters": ["JsonFilter"], "query": [">", "$driver", "99.0.0"]},
    ],
)
def test_so_they_do_in_the_other_filters(hints):
    versions = "98.1.1", "570.86.15"
    cloud = Simulation({"hosts": [host(one, capabilities={"driver": one}) for one in versions]})
    assert passing(cloud, ask(hints=hints)) == ["570.86.15"]


def test_one_dot_makes_a_version_only_of_a_gpus_software():
    cloud = Simulation({"hosts": [host("h", capabilities={"cuda_version": "12.4", "x": "12.4"})]})
    assert passing(cloud, ask(specs={"cuda_version": ">= 12.10"})) == []
    assert passing(cloud, ask(specs={"x": ">= 12.10"})) == ["h"]


def test_a_suffix_that_is_asked_for_is_not_ignored():
    cloud = Simulation({"hosts": [host("h", capabilities={"kernel": "5.15.0-generic"})]})
    with pytest.raises(errors.InvalidRequest, match="'s==' compares text"):
        passing(cloud, ask(specs={"kernel": "== 5.15.0-realtime"}))
    hints = {"filters": ["JsonFilter"], "query": ["=", "$kernel", "5.15.0-realtime"]}
    assert passing(cloud, ask(hints=hints)) == []
