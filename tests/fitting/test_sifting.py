"""Hosts that are judged many at once get the verdicts that each would get alone."""

import random

import pytest

from scheduler._engine.fitting import fitter, sieve
from scheduler._engine.fleet.columns import CodedColumn
from tests.support.shapes import ask, governed, hosts_of, refusal
from tests.support.trees import fleet_of, node

PAIR = "resources_c{0}=VCPU:{1}&resources_g{0}=PGPU:{2}&same_subtree=c{0},g{0}"


def server(name, vcpus, busy, step=1):
    """Two sockets with these vCPUs free, each with three cards that may be `busy`."""

    def socket(n):
        cards = [
            node(f"gpu{card}", PGPU=1) | {"used": {"PGPU": int((n, card) in busy)}}
            for card in range(3)
        ]
        inventory = {"total": 16, "step_size": step}
        return node(f"numa{n}", *cards, VCPU=inventory) | {"used": {"VCPU": 16 - vcpus[n]}}

    return node(name, socket(0), socket(1))


def random_fleet(chance, count=60):
    places = [(n, card) for n in range(2) for card in range(3)]
    return [
        server(
            f"h{number}",
            [chance.randrange(17), chance.randrange(17)],
            chance.sample(places, chance.randrange(5)),
            step=chance.choice([1, 1, 1, 2]),
        )
        for number in range(count)
    ]


def random_request(chance):
    def vcpus():
        return chance.randint(1, 14)

    pairs = "&".join(PAIR.format(n, vcpus(), 1) for n in (1, 2))
    return chance.choice(
        [
            {"query": pairs},
            {"query": pairs + "&group_policy=isolate"},
            {"query": pairs + "&member_of_g1=odd"},
            {"query": pairs + "&in_tree_g1=h7"},
            {"query": pairs + "&resources=DISK_GB:60"},
            ask(vcpus=vcpus(), ram=0, gpus=chance.randint(1, 3), specs={"hw:numa_nodes": 1}),
            ask(vcpus=2 * vcpus(), ram=0, gpus=chance.randint(1, 5), specs={"hw:numa_nodes": 2}),
        ]
    )


@pytest.fixture
def searches(monkeypatch):
    made, puzzle = [], fitter.FitProblem
    monkeypatch.setattr(fitter, "FitProblem", lambda *given: made.append(given) or puzzle(*given))
    return made


@pytest.mark.parametrize("seed", range(4))
def test_the_same_hosts_pass_together_as_alone(seed, monkeypatch):
    monkeypatch.setattr(sieve, "FEWEST", 2)
    chance = random.Random(seed)
    hosts = random_fleet(chance, 40)
    pools = [
        node(name, DISK_GB=size) | {"shares_with": [aggregate]}
        for name, size, aggregate in (("small", 50, "default"), ("large", 100, "odd"))
    ]
    odd = {"hosts": [host["name"] for host in hosts[1::2]]}
    simulation = fleet_of(*hosts, *pools[: seed % 2 * 2], aggregates={"odd": odd})
    outcomes = set()
    for _ in range(8):
        request = random_request(chance)
        together = simulation.explain(request)
        alone = {
            host["name"]: simulation.explain(request | {"force_hosts": [host["name"]]})
            for host in hosts
        }
        passing = {name for name, answer in alone.items() if answer["ranked"]}
        assert {one["host"] for one in together["ranked"]} == passing
        assert together["rejected"] == {
            name: alone[name]["rejected"][name] for name in alone.keys() - passing
        }
        assert simulation.explain(request, limit=0)["funnel"][-1]["left"] == len(passing)
        outcomes |= {bool(passing), len(passing) == len(hosts)}
    assert outcomes == {True, False}


def crossed_fleet(count):
    """Every host has its free cards on one socket, and its vCPUs on the other."""
    chance, hosts = random.Random(1), []
    for number in range(count):
        full, vcpus = number % 2, [chance.randint(1, 6)] * 2
        vcpus[full] = chance.randint(10, 16)
        busy = [*((full, card) for card in range(3)), (1 - full, chance.randrange(3))]
        hosts.append(server(f"h{number}", vcpus, busy))
    return hosts


TOGETHER = ask(vcpus=8, ram=0, gpus=1, specs={"hw:numa_nodes": 1})


def test_a_few_searches_refuse_a_fleet_and_name_its_closest_host(searches):
    closest = server("closest", [7, 12], [(1, card) for card in range(3)])
    simulation = fleet_of(*crossed_fleet(500), closest)
    error = refusal(simulation, TOGETHER)
    assert "501 with enough VCPU in total, but not together (wanted 8; 19 free" in str(error)
    assert len(searches) < 15
    assert simulation.why(error.request_id)["tried"][0]["nearest_miss"]["host"] == "closest"


@pytest.mark.parametrize("stack", [{"weighers": ["CPUWeigher"]}, {"driver": "chance"}])
def test_the_one_host_that_fits_is_found_among_those_sifted_out(stack, searches):
    needle = server("needle", [8, 0], [(0, 0), (0, 1)])
    simulation = fleet_of(*crossed_fleet(500), needle, stacks={"default": stack})
    assert hosts_of(simulation.select_destinations(TOGETHER)) == ["needle"]
    assert len(searches) < 15


def test_an_alternate_must_have_its_own_room():
    hosts = [server("best", [16, 16], []), server("crossed", [16, 7], [(0, 0), (0, 1), (0, 2)])]
    stacks = {"default": {"weighers": ["CPUWeigher"]}}
    simulation = fleet_of(*hosts, server("tight", [8, 1], []), stacks=stacks)
    (selection,) = simulation.select_destinations(TOGETHER)["selections"]
    assert (selection["host"], selection["alternates"]) == ("best", [{"host": "tight"}])


def test_whole_hosts_are_sifted_by_what_they_have_and_not_by_their_rules():
    hosts = [node(f"h{n}", node("a", VCPU=4 + n % 3), node("b", VCPU=6)) for n in range(40)]
    large = node("large", node("a", VCPU={"total": 8, "max_unit": 2}), node("b", VCPU=1))
    simulation = fleet_of(
        *hosts,
        large,
        stacks={"metal": {"driver": "baremetal"}},
        aggregates={"metal": governed("*", stack="metal")},
    )
    request = ask(vcpus=8, ram=0, specs={"hw:numa_nodes": 1}, aggregate="metal")
    assert [one["host"] for one in simulation.explain(request, limit=5)["ranked"]] == ["large"]


def test_a_flat_host_with_a_unit_rule_is_not_taken_to_fit():
    ruled = node("ruled", VCPU={"total": 8, "step_size": 2})
    simulation = fleet_of(
        node("plain", VCPU=4), ruled, stacks={"default": {"weighers": {"CPUWeigher": -1}}}
    )
    for request, left in ((ask(vcpus=3, ram=0), 1), ({"query": "resources=VCPU:0.5"}, 0)):
        assert simulation.explain(request, limit=1)["funnel"][-1]["left"] == left


@pytest.mark.parametrize(
    "change",
    [
        {"traits": []},
        {"fault": "fell off the bus"},
        {"inventory": {"PGPU": {"total": 2, "max_unit": 1}}},
    ],
)
def test_a_host_that_is_described_anew_is_judged_as_it_now_is(change):
    card = node("card", PGPU=2) | {"traits": ["CUSTOM_FAST"]}
    other = node("other", PGPU=2) | {"traits": ["CUSTOM_FAST"], "used": {"PGPU": 2}}
    request = {"query": "resources_g=PGPU:2&required_g=CUSTOM_FAST"}
    simulation = fleet_of(node("h", card, other, node("slow", PGPU=2)))
    assert simulation.explain(request)["ranked"]
    simulation.apply({"hosts": [node("h", card | change, other, node("slow", PGPU=2))]})
    assert not simulation.explain(request)["ranked"]


@pytest.mark.parametrize("alike", [5, 20])
def test_a_near_miss_is_not_lost_among_hosts_that_miss_in_another_way(alike):
    def two_sockets(name, *free):
        sockets = (
            node(f"n{n}", VCPU=16, MEMORY_MB=16, PGPU=1)
            | {"used": {"VCPU": 16 - vcpus, "MEMORY_MB": 16 - ram, "PGPU": 1 - gpus}}
            for n, (vcpus, ram, gpus) in enumerate(free)
        )
        return node(name, *sockets)

    hosts = [two_sockets(f"a{n}", (6, 7, 1), (16, 1, 0)) for n in range(alike)]
    stacks = {"default": {"weighers": ["CPUWeigher"]}}
    simulation = fleet_of(*hosts, two_sockets("b", (0, 7, 1), (16, 4, 1)), stacks=stacks)
    request = ask(vcpus=8, ram=8, gpus=1, specs={"hw:numa_nodes": 1})
    miss = simulation.explain(request)["nearest_miss"]
    assert (miss["relax"], miss["host"]) == ("capacity: MEMORY_MB", "b")


def test_a_column_whose_reader_fails_midway_keeps_no_old_answer():
    column, hosts = CodedColumn(lambda divisor: 6 // divisor), [1, 1]
    column.refresh(hosts)
    assert column.map("itself", float).tolist() == [6, 6]
    column.stale |= {0, 1}
    with pytest.raises(ZeroDivisionError):
        column.refresh([2, 0])
    column.refresh([2, 1])
    assert column.map("itself", float).tolist() == [3, 6]
