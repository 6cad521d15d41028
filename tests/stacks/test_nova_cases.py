"""Our filters and weighers give the answers that Nova's gave."""

import json

import pytest

from scheduler import Simulation
from tests.support.shapes import ROOT

CASES = [json.loads(line) for line in (ROOT / "tests/cases/nova.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_same_hosts_pass_with_the_same_scores(case):
    simulation = Simulation(case["fleet"])
    for check in case["checks"]:
        ranked = simulation.explain(check["request"])["ranked"]
        scores = {entry["host"]: entry["score"] for entry in ranked}
        assert sorted(scores) == sorted(check["passing"]), check["request"]
        assert list(scores.values()) == sorted(scores.values(), reverse=True)
        if "scores" in check:
            assert scores == pytest.approx(check["scores"], abs=1e-9)
