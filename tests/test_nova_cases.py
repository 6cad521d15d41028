"""Our filters and weighers give the answers that Nova's gave."""

import json
from importlib.metadata import entry_points

import pytest

from scheduler import Simulation
from tests.support.shapes import ROOT, passing

CASES = [json.loads(line) for line in (ROOT / "tests/cases/nova.jsonl").read_text().splitlines()]


def cases_using_only_our(kind):
    ours = entry_points(group=f"scheduler.{kind}").names
    return [
        pytest.param(case, case["fleet"]["stacks"]["default"][kind], id=case["name"])
        for case in CASES
        if all(isinstance(n, str) and n in ours for n in case["fleet"]["stacks"]["default"][kind])
    ]


@pytest.mark.parametrize(("case", "filters"), cases_using_only_our("filters"))
def test_the_same_hosts_pass(case, filters):
    simulation = Simulation(case["fleet"] | {"stacks": {"default": {"filters": filters}}})
    answers = [passing(simulation, check["request"]) for check in case["checks"]]
    assert answers == [sorted(check["passing"]) for check in case["checks"]]


@pytest.mark.parametrize(("case", "weighers"), cases_using_only_our("weighers"))
def test_the_hosts_that_passed_get_the_same_scores(case, weighers):
    simulation = Simulation(case["fleet"] | {"stacks": {"default": {"weighers": weighers}}})
    checks = [check for check in case["checks"] if "scores" in check]
    assert checks
    for check in checks:
        ranked = simulation.explain(check["request"] | {"force_hosts": check["passing"]})["ranked"]
        scores = {entry["host"]: entry["score"] for entry in ranked}
        assert scores == pytest.approx(check["scores"], abs=1e-9)
