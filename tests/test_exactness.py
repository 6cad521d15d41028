"""The fitter against a brute force, on seeded random trees and queries."""

import random
from collections import Counter

import pytest

from tests.support.brute_force import every_candidate, most_copies, random_case
from tests.support.trees import as_set, fleet_of, taken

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
