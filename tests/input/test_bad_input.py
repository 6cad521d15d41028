"""Bad input names the field and the cause, and changes nothing."""

import functools

import pytest

from scheduler import Client, Simulation, errors
from scheduler._model.input.documents import load_document
from tests.support.shapes import ask, host, select

DEEP = functools.reduce(
    lambda below, _: {"name": "n", "children": [below]}, range(40), {"name": "n"}
)


@pytest.fixture
def simulation():
    simulation = Simulation({"hosts": [host("h", gpus=2)], "flavors": {"m1.small": {"vcpus": 1}}})
    before = simulation.get_host("h"), simulation.list_hosts(), simulation.apply({})
    yield simulation
    assert (simulation.get_host("h"), simulation.list_hosts(), simulation.apply({})) == before
    assert select(simulation)["host"] == "h"


def message(error, call, *arguments):
    with pytest.raises(error) as raised:
        call(*arguments)
    return str(raised.value)


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("m1", "request: must be a mapping"),
        ({}, "request: flavor: is required"),
        ({"flavor": "m1.smal"}, "request.flavor: no flavor is named 'm1.smal'; did you mean"),
        ({"flavor": {"vcpu": 1}}, "request.flavor.vcpu: unknown key"),
        (ask(vcpus=-1), "request.flavor.vcpus: must be greater than or equal to 0, not -1"),
        (ask(vcpus=1.5), "request.flavor.vcpus: must be a valid integer"),
        (ask(vcpus=True), "request.flavor.vcpus: must be a number, not true"),
        (ask(ram="lots"), "request.flavor.memory_mb: must be a valid integer, not 'lots'"),
        (ask(count=0), "request.count: must be greater than or equal to 1"),
        (ask(count=10**9), "request.count: must be less than or equal to 10000"),
        (ask("u1", count=2), "request: count: is 2, but instances lists 1"),
        (ask("u1", "u1"), "request: instances: 'u1' is listed 2 times"),
        (ask(instances=[]), "request: instances: must list 1 to"),
        (ask("a\0b"), "request.instances[0].uuid: must be 1 to 255 printable characters"),
        (ask(aggregate="nope"), "request.aggregate: no aggregate is named 'nope'"),
        (ask(ignore_hosts=3), "request.ignore_hosts: must be a list"),
        (ask(hints={"same_host": {"a": 1}}), "request.hints.same_host: {'a': 1} is not of type"),
        (ask(hints={"x": float("nan")}), "request.hints.x: must be a JSON value"),
        (ask(hints={"x": "\ud800"}), "request.hints.x: is not valid Unicode"),
        (ask(gpus=1, specs={"capabilities:gpus": 2}), "request.flavor: extra_specs.gpus: another"),
        (ask(colour=None), "request.colour: unknown key"),
    ],
)
def test_a_bad_request(simulation, request_, expected):
    found = message(errors.InvalidRequest, simulation.select_destinations, request_)
    assert found.startswith(expected)


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ([], "report: must be a mapping"),
        ({}, "report: name: is required"),
        ({"name": "a/b"}, "name: must not contain '/'"),
        (host("h", gpus="two"), "report of 'h': inventory.PGPU.total: must be a valid integer"),
        (host("h", gpus={"total": 1, "reserved": 2}), "inventory.PGPU: reserved (2) exceeds total"),
        (host("h", gpus={"total": 1, "step_size": 0.0001}), "step_size: must be in whole thous"),
        ({"name": "h", "inventory": {"vcpu": 1}}, "inventory.vcpu: a resource class is written in"),
        (host("h", used={"VPCU": 1}), "used.VPCU: h has no such inventory"),
        (host("h", capabilities={"gpus": "many"}), "capabilities.gpus: must be a valid integer"),
        (host("h", children=[{"name": "a"}] * 2), "children: 'a' is listed 2 times"),
        (host("h", seq=-1, novel=1), "seq: must be greater than or equal to 0"),
        (host("h", capabilities={"n": 2**64}), "capabilities.n: must fit in 64 bits"),
        (host("h", seq=10**5000), "seq: is too large a number"),
        (host("h", capabilities={"n": ["x" * 1000] * 1000}), "is larger than 1,000,000 characters"),
        (DEEP, "children: nested more than 32 deep"),
        (host("h", capabilities={"a": DEEP}), "capabilities.a: is nested more than 32 deep"),
    ],
)
def test_a_bad_report(simulation, report, expected):
    assert expected in message(errors.InvalidRequest, simulation.update_capabilities, report)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"aggregate": {}}, "aggregate: unknown key"),
        ({"hosts": [host("a", colour="red")]}, "hosts[0].colour: unknown key"),
        ({"hosts": [host("a"), host("a")]}, "hosts[1]: name: 'a' is already hosts[0]"),
        ({"hosts": [host("a", capabilities={"gpus": -1})]}, "hosts[0].capabilities.gpus: must be"),
        ({"aggregates": {"a": {"stack": "defualt"}}}, "aggregates.a.stack: no stack is named"),
        ({"aggregates": {"é" * 40: {}}}, "is too long for a topic"),
        (
            {"stacks": {"s": {"driver": "magic"}}},
            "stacks.s.driver.magic: no such driver is installed",
        ),
        ({"stacks": {"s": {"weighers": {"RAMWeigher": "x"}}}}, "weighers.RAMWeigher.multiplier:"),
        ({"stacks": {"s": {"filters": [{"limit": 1}]}}}, "stacks.s.filters[0].name: is required"),
        (
            {"flavors": {"f": {"extra_specs": {"gpus": "<= 1"}}}},
            "flavors.f.extra_specs.gpus: is an",
        ),
        ({"disabled": {"h": "no"}}, "disabled: h needs a reason, or false to enable it"),
        ({"disabled": {"h": None}}, "disabled: h needs a reason, or false to enable it"),
    ],
)
def test_a_bad_fleet_file_lands_no_part_of_itself(simulation, entries, expected):
    fleet = {"hosts": [host("new")], "disabled": {"h": "would stop it"}} | entries
    assert expected in message(errors.InvalidPolicy, simulation.apply, fleet)


def test_yaml_keeps_what_people_wrote():
    text = b"\xef\xbb\xbfa: [no, 007, 1.10, 2026-01-02, 12:30, 1e3]\r\n1: [2, -0.5, true, ~, '3']"
    assert load_document(text) == {
        "a": ["no", "007", "1.10", "2026-01-02", "12:30", "1e3"],
        "1": [2, -0.5, True, None, "3"],
    }
    assert load_document(b"a: &x {b: 1, c: 1}\nd: {<<: *x, c: 2}")["d"] == {"b": 1, "c": 2}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"a: 1\nb: 2\na: 3", "line 3: the key 'a' is repeated"),
        (b'{"a": 1,\n "a": 2}', "line 2: the key 'a' is repeated"),
        (b"a:\n\t- 1", "line 2: is indented with a tab"),
        (b"a: 1\nb: \xff", "line 2: is not text"),
    ],
)
def test_a_file_that_does_not_parse_gives_its_line(text, expected):
    assert message(ValueError, load_document, text).startswith(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"transport_url": "amqp://me:secret@127.0.0.1"}, "transport_url: must be like rabbit://"),
        ({"transport_url": "rabbit://me:secret@127.0.0.1:x/"}, "transport_url: must be like"),
        ({"connection": "me:secret@127.0.0.1"}, "[database] connection: is not a URL"),
        ({"connection": "oracle://me:secret@127.0.0.1"}, "must begin with sqlite, postgresql or"),
        ({"host_timout": 1}, "no option 'host_timout'; did you mean 'host_timeout'?"),
        ({"timeout": None}, "timeout: must be seconds"),
        ({"host_timeout": "soon"}, "[scheduler] host_timeout"),
        ({"config_file": "missing.conf"}, "missing.conf"),
    ],
)
def test_bad_configuration_is_named_without_its_password(options, expected):
    found = message(errors.InvalidConfig, lambda: Client(**options))
    assert expected in found
    assert "secret" not in found
