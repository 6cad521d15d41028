"""`candidates` gives the answers that Placement gave, except where Placement breaks its rules."""

import json

import pytest

from scheduler import Simulation, errors
from tests.support.shapes import ROOT
from tests.support.trees import as_set


def cases(name):
    lines = (ROOT / "tests/cases" / name).read_text().splitlines()
    return pytest.mark.parametrize(
        "case", list(map(json.loads, lines)), ids=lambda case: case["name"]
    )


@cases("placement.jsonl")
def test_the_same_candidates_and_the_same_errors(case):
    simulation = Simulation(case["fleet"])
    for check in case["checks"]:
        if "error" in check:
            with pytest.raises(getattr(errors, check["error"])):
                simulation.candidates(check["query"])
        else:
            found = simulation.candidates(check["query"])
            assert as_set(found) == as_set(check["candidates"]), check["query"]
            assert len(found) == len(check["candidates"])


@cases("quirks.jsonl")
def test_where_placement_departs_from_its_rules_the_rules_win(case):
    simulation = Simulation(case["fleet"])
    if case["name"] == "first-group-policy-wins":
        with pytest.raises(errors.InvalidRequest, match="group_policy: is given more than once"):
            simulation.candidates(case["query"])
    else:
        found = simulation.candidates(case["query"])
        assert as_set(found) == as_set(case["brute_force"]["candidates"])
