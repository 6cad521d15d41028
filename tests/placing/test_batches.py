"""`select_many`: independent requests, decided in order."""

import pytest

from scheduler import Simulation, errors
from tests.support import plugins
from tests.support.shapes import TENANT, ask, governed, host, hosts_of, stacked

APART = {"name": "g", "policy": "anti-affinity"}


def fleet():
    return Simulation({"hosts": [host(f"h{n}", gpus=2) for n in range(6)]})


def outcome(answer):
    return answer["error"]["code"] if "error" in answer else hosts_of(answer)


def test_it_answers_as_one_call_after_another_would():
    requests = [ask(f"u{n}", gpus=n % 3, group=APART if n % 2 else None) for n in range(14)] + [
        ask("a", "b", "c"),
        ask("u1", gpus=1, group=APART),
        ask("u1", gpus=2),
        ask("last"),
    ]
    single, expected = fleet(), []
    for request in requests:
        try:
            expected.append(hosts_of(single.select_destinations(request)))
        except errors.SchedulerError as problem:
            expected.append(type(problem).__name__)
    assert list(map(outcome, fleet().select_many(requests))) == expected
    assert {"NoValidHost", "Conflict"} <= {one for one in expected if isinstance(one, str)}


def test_each_failure_says_why_and_leaves_the_others_placed():
    simulation = fleet()
    first, refused, bad, odd, unknown, last = simulation.select_many(
        [ask("a"), ask("b", gpus=9), {"flavor": {"vcpus": -1}}, 7, {"flavor": "m9"}, ask("c")]
    )
    assert sorted(claim["instance_uuid"] for claim in simulation.list_claims()) == ["a", "c"]
    assert first == simulation.select_destinations(ask("a")) and last["selections"]
    assert refused["error"].keys() == {"code", "message", "request_id"}
    assert simulation.why(refused["error"]["request_id"])["instance_uuid"] == "b"
    assert bad["error"]["message"].startswith("request.flavor.vcpus")
    assert "no flavor is named 'm9'" in unknown["error"]["message"]
    assert list(map(outcome, (bad, odd, unknown))) == ["InvalidRequest"] * 3
    assert len({simulation.why(uuid)["request_id"] for uuid in "abc"}) == 3


def test_it_is_safe_to_repeat(ledger, connect):
    client = connect(ledger)
    client.apply({"hosts": [host("h", vcpus=1000, ram=10**7)]})
    requests = [ask(f"u{n}") for n in range(600)]
    assert client.select_many(requests) == connect(ledger).select_many(requests)
    assert len(client.list_claims()) == 600


def test_its_length_is_bounded():
    assert fleet().select_many([]) == []
    with pytest.raises(errors.InvalidRequest, match=r"requests: .*1,?000"):
        fleet().select_many([ask()] * 1001)
    with pytest.raises(errors.InvalidRequest, match="requests: "):
        fleet().select_many(ask())


def test_a_request_sees_what_has_expired_and_a_sites_plugin_is_asked():
    simulation = stacked([host("h", gpus=1)], filters=[f"{plugins.MODULE}.Anything"])
    assert list(map(outcome, simulation.select_many([ask(gpus=1)] * 2))) == [["h"], "NoValidHost"]
    simulation.advance(3600)
    assert list(map(outcome, simulation.select_many([ask(gpus=1)]))) == [["h"]]


def test_a_tenant_is_held_to_its_project_and_to_the_rule_for_one_call(connect, tmp_path):
    tenant = fleet().acting_as(TENANT)
    answers = tenant.select_many([ask(), ask(project_id="web"), ask(hints={"stack": "default"})])
    assert list(map(outcome, answers))[1:] == ["Forbidden"] * 2 and answers[0]["selections"]
    (rules := tmp_path / "rules.yaml").write_text("select_destinations: rule:operator")
    (config := tmp_path / "s.conf").write_text(f"[oslo_policy]\npolicy_file = {rules}")
    with pytest.raises(errors.Forbidden, match="select_destinations"):
        connect("sqlite://", config_file=config).acting_as(TENANT).select_many([ask()])


def test_a_refusal_by_many_aggregates_fits_on_a_screen():
    names = [f"h{n:03}" for n in range(200)]
    aggregates = {name: governed(name) for name in names}
    simulation = Simulation({"hosts": list(map(host, names)), "aggregates": aggregates})
    error = simulation.select_many([ask("big", vcpus=999)])[0]["error"]
    assert "and 195 more aggregates refuse it" in error["message"] and len(error["message"]) < 1000
