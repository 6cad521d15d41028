"""The fitter against a brute force, on seeded random trees and queries."""

import random
from collections import Counter

import pytest

from tests.support.brute_force import every_candidate, most_copies, most_dealt, random_case
from tests.support.shapes import ask
from tests.support.trees import as_set, cards, fleet_of, node, taken

CASES_A_SEED = 60
MOST = 4


@pytest.mark.parametrize("seed", range(5))
def test_candidates_and_placing_agree_with_trying_everything(seed):
    chance, outcomes = random.Random(seed), Counter()
    with fleet_of() as simulation:
        for _ in range(CASES_A_SEED):
            case = random_case(chance)
            # An earlier case's pool would otherwise live on.
            simulation.apply({"hosts": [{"name": "pool", "shares_with": []}]})
            simulation.apply({"hosts": case.roots})
            outcomes[check(simulation, case)] += 1
    assert outcomes[0] >= 10 and CASES_A_SEED - outcomes[0] >= 10, "the cases are one-sided"


def check(simulation, case):
    """Returns how many instances fit."""
    expected = every_candidate(case)
    listed = simulation.candidates(case.query)
    assert as_set(listed) == expected, case
    assert len(listed) == len(expected), case

    fits = simulation.explain({"query": case.query, "count": MOST})["fits"]["default"]
    assert fits == most_copies(case, expected, MOST), case
    if expected:
        assert as_set([taken(simulation, query=case.query, instances=[{"uuid": "u"}])]) <= expected
        simulation.release("u")
    return fits


def test_as_many_numa_flavors_fit_as_there_are_ways_to_deal_out_their_cells():
    chance, outcomes = random.Random(0), set()
    with fleet_of() as simulation:
        for _ in range(CASES_A_SEED):
            count, gpus = chance.randint(1, 3), chance.randint(0, 3)
            rooms = [
                (chance.randint(2, 9), chance.randint(1, 4), chance.randint(0, 3)) for _ in "abcd"
            ]
            nodes = (
                node(
                    f"n{n}",
                    *cards(good, traits=["CUSTOM_A"]),
                    *cards(1, 9),
                    VCPU=cpus,
                    MEMORY_MB=1024 * gb,
                )
                for n, (cpus, gb, good) in enumerate(rooms)
            )
            simulation.apply({"hosts": [node("h", *nodes)]})
            specs = {"hw:numa_nodes": count} | ({"trait:CUSTOM_A": "required"} if gpus else {})
            request = ask(gpus=gpus, vcpus=2 * count, ram=1024 * count, specs=specs, count=MOST)
            cells = [(2, 1, len(range(cell, gpus, count))) for cell in range(count)]
            expected = most_dealt(rooms, cells, MOST)
            assert simulation.explain(request)["fits"] == {"default": expected}, (rooms, cells)
            outcomes.add(expected)
    assert outcomes == set(range(MOST + 1))
