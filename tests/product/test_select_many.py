"""`scheduler select-many`, which shows every request's outcome and then fails as the first did."""

import csv
import io
import json

import pytest

from scheduler import Client
from tests.support.shapes import ROOT

PLACED = "- {flavor: m1.small, count: 2}\n"
REFUSED = "- flavor: {vcpus: 100000}\n"
INVALID = "- flavor: m1.small\n  count: many\n"


@pytest.fixture
def select_many(run, tmp_path):
    run("apply", str(ROOT / "etc/fleet.yaml"))

    def select_many(text, *options):
        (tmp_path / "many.yaml").write_text(text)
        return run("select-many", "many.yaml", *options)

    return select_many


def rows_of(output):
    return list(csv.DictReader(output.splitlines()))


def test_each_instance_and_each_failure_has_a_row(select_many, as_json):
    status, output, complaint = select_many(PLACED + REFUSED + PLACED, "-f", "csv")
    rows = rows_of(output)
    assert [row["number"] for row in rows] == ["1", "1", "2", "3", "3"]
    refused = rows.pop(2)
    assert (status, refused["error"], refused["host"]) == (3, "NoValidHost", "")
    assert as_json("why", refused["request_id"])["request_id"] == refused["request_id"]
    assert complaint == (
        "scheduler: NoValidHost: 1 of 3 requests failed; the first is number 2: "
        f"{refused['message']}\n"
    )
    claimed = {(claim["claim_id"], claim["host"]) for claim in as_json("claim", "list")}
    assert claimed == {(row["claim_id"], row["host"]) for row in rows}


@pytest.mark.parametrize(
    ("text", "status"), [(PLACED, 0), ("[]", 0), (REFUSED + INVALID, 3), (INVALID + REFUSED, 2)]
)
def test_the_status_is_that_of_the_first_failure(select_many, text, status):
    found, table, _ = select_many(text)
    assert (found, " error " in table) == (status, bool(status))


def test_json_is_the_calls_answer_and_may_come_from_standard_input(select_many, run, monkeypatch):
    requests = json.dumps([{"flavor": "m1.small"}, {"flavor": "m1.small", "count": "many"}])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(requests.encode())))
    status, output, _ = run("select-many", "-", "-f", "json")
    placed, invalid = json.loads(output)
    assert (status, set(placed)) == (2, {"selections", "hints", "warnings"})
    assert invalid["error"]["message"].startswith("request.count: ")


def test_an_invalid_request_has_its_line(select_many):
    text = PLACED + INVALID + "- 1.5\n- flavor: unheard-of\n- count: 0\n  colour: red\n"
    *_, count, number, flavor, two = rows_of(select_many(text, "-f", "csv")[1])
    assert count["message"].startswith("many.yaml: line 3: request.count: ")
    assert number["message"].startswith("many.yaml: line 4: request: ")
    assert flavor["message"].startswith("many.yaml: line 5: ")
    assert "line 6: request.count" in two["message"] and "line 7: request.colour" in two["message"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is empty"),
        ("flavor: m1.small", "must hold a list"),
        (PLACED + "- count:\n", "line 2: [1].count: "),
        (PLACED + "- {a: 1, a: 2}", "line 2: the key 'a' is repeated"),
        pytest.param(PLACED * 1001, "requests: ", id="too many"),
    ],
)
def test_a_bad_file_places_nothing(select_many, as_json, text, problem):
    status, output, complaint = select_many(text)
    assert (status, output, as_json("claim", "list")) == (2, "", [])
    assert complaint.startswith(f"scheduler: InvalidRequest: many.yaml: {problem}")


def test_a_warning_names_its_request(select_many):
    status, _, warned = select_many(PLACED + "- {flavor: m1.small, hints: {near: x}}")
    assert (status, warned) == (0, "warning: request 2: the hint 'near' was ignored\n")


def test_an_outage_of_some_does_not_invite_a_repeat_of_all(select_many, monkeypatch):
    answer = Client.select_many
    out = {"error": {"code": "Unavailable", "message": "no worker", "request_id": "req-1"}}
    monkeypatch.setattr(Client, "select_many", lambda *given: [*answer(*given), out])
    status, _, complaint = select_many(PLACED)
    assert status == 1 and "1 of 2 requests failed, so send only those again" in complaint
    assert select_many("[]")[0] == 4


def test_a_list_that_is_too_long_is_told_the_limit(select_many):
    status, _, complaint = select_many(PLACED * 1001)
    assert status == 2 and complaint.endswith("must have at most 1,000 items\n")
