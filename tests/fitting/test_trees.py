"""Queries and flavors that say where in a host their amounts go."""

import pytest

from scheduler import errors
from tests.support.shapes import ask, governed, passing, refusal
from tests.support.trees import (
    as_set,
    cards,
    fleet_of,
    gpu_host,
    gpus_by_node,
    node,
    one_gpu_groups,
    taken,
)

PAIRS = (
    "resources_c1=VCPU:1,MEMORY_MB:1024&resources_f1=FPGA:1&same_subtree=_c1,_f1{}&"
    "resources_c2=VCPU:1,MEMORY_MB:1024&resources_f2=FPGA:1&same_subtree=_c2,_f2"
)
IN_PROPORTION = "resources_c=VCPU:2,MEMORY_MB:2048&resources_f=FPGA:2&"
ON_A_SOCKET = "required_n=HW_NUMA_ROOT&resources_g=PGPU:4&can_split=_g&same_subtree=_n,_g"


def two_nodes():
    nodes = (node(f"n{n}", node("f", FPGA=2), VCPU=4, MEMORY_MB=4096) for n in (0, 1))
    return fleet_of(node("h", *nodes))


def pairs_on(*counts):
    used = {f"h/n{n}": count for n, count in enumerate(counts) if count}
    compute = {path: {"VCPU": n, "MEMORY_MB": 1024 * n} for path, n in used.items()}
    return compute | {f"{path}/f": {"FPGA": n} for path, n in used.items()}


@pytest.mark.parametrize(
    "query",
    [
        PAIRS.format(""),
        IN_PROPORTION + "can_split=_c,_f&same_subtree=_c,_f",
        IN_PROPORTION + "can_split:c,f&same_subtree:c,f",
    ],
)
def test_two_pairs_have_exactly_three_candidates(query):
    found = two_nodes().candidates(query)
    assert len(found) == 3
    assert as_set(found) == as_set([pairs_on(1, 1), pairs_on(2, 0), pairs_on(0, 2)])


@pytest.mark.parametrize("apart", [",!_c2", ",!f2", "&group_resources=c1:f1:!c2"])
def test_pairs_that_are_kept_apart_have_one(apart):
    assert two_nodes().candidates(PAIRS.format(apart)) == [pairs_on(1, 1)]
    assert taken(two_nodes(), query=PAIRS.format(apart)) == pairs_on(1, 1)


def test_a_flavor_speaks_the_same_language():
    specs = {
        **{f"resources_c{n}:VCPU": 1 for n in (1, 2)},
        **{f"resources_c{n}:MEMORY_MB": 1024 for n in (1, 2)},
        **{f"resources_f{n}:FPGA": 1 for n in (1, 2)},
        "same_subtree": "c1,f1,!c2; c2,f2",
        "group_policy": "isolate",
    }
    answer = two_nodes().select_destinations(ask(vcpus=2, ram=2048, specs=specs))
    assert (answer["selections"][0]["allocations"], answer["warnings"]) == (pairs_on(1, 1), [])


def test_no_filter_compares_the_specs_that_make_the_query():
    stack = {"filters": ["AggregateInstanceExtraSpecsFilter", "ComputeCapabilitiesFilter"]}
    host = gpu_host("h") | {"capabilities": {"can_split": "no"}}
    specs = {"resources_g:PGPU": 2, "can_split": "_g", "group_policy": "none"}
    assert passing(fleet_of(host, stacks={"default": stack}), ask(specs=specs)) == ["h"]


def test_a_resources_spec_replaces_the_flavors_size():
    specs = {"resources:VCPU": 0, "resources:MEMORY_MB": 512, "resources:FPGA": 1}
    assert taken(two_nodes(), ask(specs=specs)) == {
        "h/n0": {"MEMORY_MB": 512},
        "h/n0/f": {"FPGA": 1},
    }


def test_a_query_gives_the_amounts_and_its_flavor_the_rest():
    fast = gpu_host("fast") | {"traits": ["CUSTOM_FAST"], "capabilities": {"arch": "arm"}}
    others = [
        fast | {"name": "x86", "capabilities": {"arch": "x86"}},
        fast | {"name": "slow", "traits": []},
    ]
    specs = {"arch": "arm", "trait:CUSTOM_FAST": "required"}
    request = ask(specs=specs | {"resources:VCPU": 2}, query="resources=VCPU:3")
    simulation = fleet_of(fast, *others)
    assert passing(simulation, request) == ["fast"]
    answer = simulation.select_destinations(request)
    assert answer["selections"][0]["allocations"] == {"fast/numa0": {"VCPU": 3}}
    assert answer["warnings"] == ["the query replaces the extra spec 'resources:VCPU'"]


def test_only_a_flavors_own_amounts_split_without_can_split():
    simulation = fleet_of(gpu_host("h"))
    assert passing(simulation, ask(specs={"resources:PGPU": 2})) == ["h"]
    for request in ({"query": "resources=PGPU:2"}, ask(specs={"resources_g:PGPU": 2})):
        assert "wanted 2; 8 free, at most 1 together" in str(refusal(simulation, request))


def test_a_flavors_trait_chooses_the_cards_and_may_be_the_hosts_own():
    mixed = node("h", *cards(2), *cards(2, 2, ["CUSTOM_H100"]), traits=["HW_CPU_X86_AVX2"])
    traits = {"trait:CUSTOM_H100": "required", "trait:HW_CPU_X86_AVX2": "required"}
    request = ask(gpus=2, vcpus=0, ram=0, specs=traits)
    simulation = fleet_of(mixed)
    assert set(taken(simulation, request)) == {"h/gpu2", "h/gpu3"}
    message = str(refusal(simulation, request))
    assert "short of PGPU on the providers that suit (wanted 2, 0 free)" in message
    for trait, paths in (("CUSTOM_H100", ["h"]), ("HW_CPU_X86_AVX2", [])):
        without = ask(gpus=2, vcpus=0, ram=0, specs={f"trait:{trait}": "forbidden"})
        assert passing(simulation, without) == paths


def test_a_large_amount_is_split_around_minimums():
    nics = (node(name, CUSTOM_KBIT={"total": 10**8, "min_unit": 1000}) for name in "ab")
    flavor = {"extra_specs": {"resources:CUSTOM_KBIT": 10**8 + 1}}
    pieces = taken(fleet_of(node("h", *nics)), flavor=flavor)
    assert pieces == {"h/a": {"CUSTOM_KBIT": 10**8 - 999}, "h/b": {"CUSTOM_KBIT": 1000}}


def test_cpu_units_follow_the_cpus_to_their_numa_nodes():
    nodes = (node(f"n{n}", VCPU=4, CUSTOM_CPU_UNITS=9600) for n in (0, 1))
    specs = {"hw:numa_nodes": 2, "resources:CUSTOM_CPU_UNITS": 8000}
    allocations = taken(fleet_of(node("h", *nodes)), ask(vcpus=4, ram=0, specs=specs))
    assert list(allocations.values()) == [{"VCPU": 2, "CUSTOM_CPU_UNITS": 4000}] * 2


def test_a_missing_trait_is_named_and_is_the_nearest_miss():
    request = ask(specs={"trait:CUSTOM_H100": "required"})
    explanation = fleet_of(gpu_host("h")).explain(request)
    assert "1 without the trait CUSTOM_H100" in explanation["refusal"]
    assert explanation["nearest_miss"]["relax"] == "traits"


@pytest.mark.parametrize(("nodes", "gpus", "spread"), [(1, 4, [4]), (2, 4, [2, 2]), (2, 3, [1, 2])])
def test_numa_nodes_share_out_cpus_memory_and_gpus(nodes, gpus, spread):
    request = ask(gpus=gpus, vcpus=8, ram=4096, specs={"hw:numa_nodes": nodes})
    allocations = taken(fleet_of(gpu_host("h", sockets=4)), request)
    cells = [path for path in allocations if path.count("/") == 1]
    each = {"VCPU": 8 // nodes, "MEMORY_MB": 4096 // nodes}
    assert [allocations[path] for path in cells] == [each] * nodes
    assert gpus_by_node(allocations) == spread
    assert all(path.startswith(tuple(cells)) for path in allocations)


def test_a_flat_host_is_one_numa_node_and_a_device_under_no_node_is_near_all():
    flat = node("flat", VCPU=8, MEMORY_MB=4096, PGPU=1)
    loose = node("loose", node("n0", VCPU=8, MEMORY_MB=4096), *cards(1))
    apart = node("apart", node("n0", VCPU=8, MEMORY_MB=4096), node("n1", *cards(1), VCPU=1))
    simulation = fleet_of(flat, loose, apart)
    assert passing(simulation, ask(gpus=1, specs={"hw:numa_nodes": 1})) == ["flat", "loose"]
    two = ask(vcpus=2, specs={"hw:numa_nodes": 2}, force_hosts=["flat"])
    assert "too few separate providers (wanted 2, at most 1" in str(refusal(simulation, two))


@pytest.mark.parametrize(
    "asked",
    [
        {"query": ON_A_SOCKET},
        {"query": one_gpu_groups(4) + "&required_n=HW_NUMA_ROOT&same_subtree=n,0,1,2,3"},
        ask(gpus=4, specs={"hw:numa_nodes": 1}),
    ],
)
def test_four_free_but_two_on_each_socket(asked):
    simulation = fleet_of(gpu_host("h"))
    taken(simulation, ask(gpus=4, vcpus=2, specs={"hw:numa_nodes": 2}))
    assert "4 free, at most 2 together" in str(refusal(simulation, asked))
    assert simulation.explain(asked)["nearest_miss"]["relax"] == "capacity: PGPU"
    assert gpus_by_node(taken(simulation, ask(gpus=4))) == [2, 2]


def test_hosts_that_refuse_alike_are_each_given_their_own_amounts():
    def host(name, spare):
        return node(name, node("n0", VCPU=spare), node("n1", *cards(1), VCPU=2))

    simulation = fleet_of(host("a", 10), host("b", 20), host("c", 20))
    rejected = simulation.explain(ask(gpus=1, vcpus=4, ram=0, specs={"hw:numa_nodes": 1}))[
        "rejected"
    ]
    assert ["12 free" in rejected[name]["why"] for name in "abc"] == [True, False, False]


def test_candidates_leave_out_what_is_claimed_faulty_or_disabled():
    broken = node("b", *cards(1)) | {"fault": "no power"}
    simulation = fleet_of(node("a", *cards(2)), broken, node("c", *cards(1)), disabled={"c": "fan"})
    (gone,) = taken(simulation, query="resources=PGPU:1")
    (left,) = {"a/gpu0", "a/gpu1"} - {gone}
    assert simulation.candidates("resources=PGPU:1") == [{left: {"PGPU": 1}}]


def test_an_aggregate_for_gpus_accepts_them_however_they_are_asked_for():
    aggregates = {"gpu": governed("h", accepts={"extra_specs": {"gpus": "*"}})}
    simulation = fleet_of(gpu_host("h"), aggregates=aggregates)
    for request in ({"query": "resources=PGPU:1"}, ask(specs={"resources_g:PGPU": 1})):
        assert passing(simulation, request) == ["h"]
    assert passing(simulation, ask(gpus=1, query="resources=VCPU:1")) == []


def test_a_move_keeps_its_query_until_it_is_given_another_size():
    simulation = fleet_of(gpu_host("a"), gpu_host("b"))
    (first,) = simulation.select_destinations({"query": ON_A_SOCKET})["selections"]
    uuid = first["instance_uuid"]
    moved = simulation.begin_move(uuid)
    assert moved["host"] != first["host"] and gpus_by_node(moved["allocations"]) == [4]
    simulation.revert_move(uuid)
    with pytest.raises(errors.InvalidRequest, match="give a new query"):
        simulation.begin_move(uuid, {"resize": {"vcpus": 2}})
    resized = simulation.begin_move(uuid, {"flavor": {"vcpus": 2}})
    assert list(resized["allocations"].values()) == [{"VCPU": 2}]


def test_bare_metal_heeds_traits_and_custom_classes():
    def metal(name, *traits):
        return node(name, traits=traits, CUSTOM_GOLD=1, VCPU={"total": 8, "min_unit": 8})

    stacks = {"default": {"driver": "baremetal"}}
    simulation = fleet_of(metal("a"), metal("b", "CUSTOM_RAID"), stacks=stacks)
    request = ask(ram=0, specs={"resources:CUSTOM_GOLD": 1, "trait:CUSTOM_RAID": "required"})
    assert taken(simulation, request) == {"b": {"CUSTOM_GOLD": 1, "VCPU": 8}}


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("", "asks for no resources"),
        ("resources", "is not written as NAME=VALUE"),
        ("resource=VCPU:1", "did you mean 'resources'"),
        ("resources=VCPU:1&resources=PGPU:1", "resources: is given more than once"),
        ("resources=VCPU:1,VCPU:2", "VCPU is given twice"),
        ("resources=PGPU:0.0005", "in whole thousandths"),
        ("resources=PGPU:nan", "must be a whole number or a share"),
        ("resources_a=VCPU:1&can_split=_b", "can_split: no group is named '_b'"),
        ("resources_a=VCPU:1&same_subtree=!a", "needs a group without !"),
        ("resources_a=VCPU:1&same_subtree=a,!_a", "both inside and outside"),
        ("resources_a=MEMORY_MB:4096&same_subtree=a&can_split=a", "more than 1024 parts"),
        ("resources=VCPU:1&limit=0", "limit: must be a whole number above 0"),
    ],
)
def test_a_bad_query_is_refused_by_its_cause(query, cause):
    simulation = fleet_of()
    with pytest.raises(errors.InvalidRequest, match=f"^query: .*{cause}"):
        simulation.candidates(query)
    assert cause in str(refusal(simulation, {"query": query}, errors.InvalidRequest))


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ({"resources:vgpu": 1}, "resources:vgpu: a resource class is written in A-Z"),
        ({"resources_a:VGPU": "two"}, "resources_a:VGPU: must be a whole number"),
        ({"trait:CUSTOM_A": "yes"}, "must be required or forbidden, not 'yes'"),
        ({"trait_a:CUSTOM_A": "required"}, "group _a has no resources"),
        ({"resources:PGPU": 1, "gpus": 2}, "gpus: another key asks for a different amount"),
        ({"traits:CUSTOM_A": "required"}, "did you mean 'trait:CUSTOM_A'"),
        ({"hw:numa_nodes": 0}, "must be from 1 to 64"),
        ({"hw:numa_nodes": 2}, "3 VCPU do not divide by 2"),
        ({"same_subtree": "_a"}, "same_subtree: no group is named '_a'"),
    ],
)
def test_a_bad_flavor_is_refused_in_a_request_and_in_a_fleet_file(specs, cause):
    request, simulation = ask(vcpus=3, specs=specs), fleet_of()
    assert cause in str(refusal(simulation, request, errors.InvalidRequest))
    with pytest.raises(errors.InvalidPolicy, match=rf"^flavors\.f\.extra_specs.*{cause}"):
        simulation.apply({"flavors": {"f": request["flavor"]}})
