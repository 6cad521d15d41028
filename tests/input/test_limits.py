"""Input past a limit is refused by name, before it costs anything. Large honest input is not."""

import functools
import json
import resource
import subprocess

import pytest

from scheduler import Client, Simulation, errors
from scheduler._model.input import limits
from scheduler._service import admission
from tests.support.cloud import SCHEDULER
from tests.support.shapes import ask, host, hosts_of, refusal, select

#: A trillion values, in a few hundred bytes.
BOMB = functools.reduce(lambda inner, _: [inner] * 10, range(12), "x" * 1000)
CYCLE = {}
CYCLE["again"] = [CYCLE, CYCLE]
LONG = "x" * 100_001
LONG_PATHS = functools.reduce(
    lambda below, _: {"name": "n" * 255, "children": [below]},
    range(30),
    {"name": "n", "children": [{"name": n} for n in range(200)]},
)
CLASSES = "resources=" + ",".join(f"C{n}:1" for n in range(41))


def keys(count, value=1):
    return {f"k{n}": value for n in range(count)}


def tree(children, classes):
    inventory = {f"C{n}": 1 for n in range(classes)}
    return host("a", children=[{"name": name, "inventory": inventory} for name in keys(children)])


@pytest.fixture
def simulation():
    heavy = {"vcpus": 1, "extra_specs": {"note:a": "x" * 90_000}}
    return Simulation({"hosts": [host("h", vcpus=10**4, ram=10**8)], "flavors": {"heavy": heavy}})


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (ask(hints={"x": BOMB}), "request: is larger than 5,000,000 characters"),
        (ask(hints=CYCLE), r"request.hints.again\[0\].*: is nested more than 100 deep"),
        (ask(hints=keys(2001)), "request.hints: has more than 2,000 keys"),
        (ask(ignore_hosts=["h"] * 100_001), "request.ignore_hosts: has more than 100,000 items"),
        (ask(vcpus=10**5000), "request.flavor.vcpus: is too large a number"),
        (ask(specs=keys(11, "x" * 10**4)), "request.flavor.extra_specs: is larger than 100,000"),
        ({"query": LONG}, "request.query: is longer than 100,000 characters"),
        ({"query": CLASSES}, "request: asks for more than 40 resource classes"),
        (ask(specs={f"trait:T{n}": "required" for n in range(201)}), "more than 200 traits"),
        (ask(hints={"x": "x" * 90_000}, count=600), "with a copy for each instance"),
        ({"flavor": "heavy", "count": 600}, "with a copy for each instance"),
        ({"instances": [{"flavor": "heavy"}] * 600}, "with a copy for each instance"),
    ],
)
def test_a_request_past_a_limit(simulation, request_, expected):
    lease = functools.partial(simulation.create_lease, start="now", duration="1h")
    for call in simulation.select_destinations, simulation.explain, lease:
        with pytest.raises(errors.InvalidRequest, match=expected):
            call(request_)
    assert simulation.list_claims() == []


def test_a_request_for_a_whole_lease_is_copied_for_each_of_its_instances(simulation):
    lease = simulation.create_lease(ask(count=20), "now", "1h")
    request = {"lease": lease["id"], "hints": keys(30, "x" * 90_000)}
    assert "a copy for each instance" in str(refusal(simulation, request, errors.InvalidRequest))


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("disable_host", {"name": "h", "reason": LONG}, "reason: is longer than 100,000"),
        ("candidates", {"query": CLASSES}, "query: asks for more than 40 resource classes"),
        ("begin_move", {"instance_uuid": "u", "request": {"query": CLASSES}}, "more than 40"),
        ("create_flavor", {"name": "f", "flavor": {"a": BOMB}}, "flavor: is larger than"),
        ("list_hosts", {"capabilities": {"a": ["1"] * 41}}, "at most 40 conditions"),
        ("list_hosts", {"traits": list(keys(201))}, "traits: lists more than 200"),
        (
            "allocate_hosts",
            {"name": "p", "project_id": "p", "count": 1, "topology": keys(41)},
            "at most 40 conditions",
        ),
        ("update_capabilities", {"report": host("a", novel=BOMB)}, "of 'a': is larger than 1,000"),
        ("update_capabilities", {"report": LONG_PATHS}, "1,000,000 characters of paths"),
        ("update_capabilities", {"report": tree(1000, 1)}, "children: has more than 1,000 prov"),
        ("update_capabilities", {"report": tree(3, 2000)}, "more than 5,000 inventories"),
        ("update_capabilities", {"report": host("a", topology=keys(33))}, "more than 32 levels"),
        ("update_capabilities", {"report": host("a", shares_with=[*keys(1001)])}, "1,000 aggreg"),
    ],
)
def test_other_calls_past_a_limit(simulation, method, arguments, expected):
    select(simulation, "u")
    with pytest.raises(errors.InvalidRequest, match=expected):
        getattr(simulation, method)(**arguments)


@pytest.mark.parametrize(
    ("fleet", "expected"),
    [
        ({"hosts": [host("a", capabilities={"a": BOMB})]}, r"hosts\[0\]: is larger than 1,000,000"),
        ({"hosts": [LONG_PATHS]}, r"hosts\[0\]: children: has more than 1,000,000"),
        ({"stacks": {"s": CYCLE}}, "stacks.s.again.*: is nested more than 100 deep"),
        ({"disabled": keys(1001, LONG[1:])}, "larger than 100,000,000 characters; apply it in"),
    ],
)
def test_a_fleet_past_a_limit(simulation, fleet, expected):
    for call in simulation.apply, simulation.preview:
        with pytest.raises(errors.InvalidPolicy, match=expected):
            call(fleet)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lambda: "hosts: [" + "1, " * 10**7 + "]", "hosts: has more than 250,000 entries"),
        (lambda: json.dumps({"hosts": [1] * 10**7}), "hosts: has more than 250,000 entries"),
        (lambda: json.dumps({"hosts": [host("h", children=[1] * 10**5)] * 100}), "hosts[0].child"),
        (lambda: json.dumps({"flavors": keys(1500, keys(2000))}), "flavors.k0.k0: unknown key"),
    ],
    ids=["yaml", "json", "lists", "mappings"],
)
def test_millions_of_bad_entries_are_refused_in_bounded_memory(tmp_path, content, expected):
    (tmp_path / "fleet").write_text(content())
    done = subprocess.run(
        [*SCHEDULER, "apply", tmp_path / "fleet"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2),
    )
    assert (done.returncode, f"fleet: line 1: {expected}" in done.stderr) == (2, True), done.stderr


def test_a_long_list_of_bad_entries_is_judged_by_its_first(simulation):
    bad = [1] * 100_000
    with pytest.raises(errors.InvalidRequest, match=r"'a': children\[0\]: must be a mapping$"):
        simulation.update_capabilities(host("a", children=bad))
    with pytest.raises(errors.InvalidRequest, match=r"^hosts\[0\]: must be a mapping$"):
        simulation.mirror_hosts(bad, 0)


@pytest.mark.parametrize("key", ["roles", "scheduler_tries"])
def test_a_context_past_a_limit(key):
    with pytest.raises(errors.InvalidRequest, match=f"context.{key}: .*at most 1,000"):
        Simulation(context={key: list(keys(1001))}).status()


def test_a_client_refuses_before_it_sends(rabbitmq):
    """No worker is there, so a call that was sent would be Unavailable."""
    with Client(transport_url=rabbitmq.url, timeout=1) as client:
        refusal(client, ask(hints=CYCLE), errors.InvalidRequest)


def test_the_largest_honest_input_is_within_the_limits():
    cards = [{"name": f"gpu{n}", "inventory": {"PGPU": 1}} for n in range(8)]
    server = host("gpu-000001", children=cards, topology={"zone": "z1", "rack": "r100"})
    assert limits.json_size(server, 10**6) * 100_000 < limits.MAX_FLEET_SIZE / 2
    member = {"uuid": "u" * 36, "properties": {"role": "db"}, **ask(gpus=1)}
    limits.check_arguments({"request": {"instances": [member] * 10_000}})
    assert Simulation().apply({"disabled": keys(5000, "repair")})["version"] == 1


def test_what_is_stored_is_still_used_when_it_is_past_a_limit(monkeypatch, connect, sqlite_ledger):
    classes = {f"C{n}": 1 for n in range(41)}
    with monkeypatch.context() as earlier:
        earlier.setattr(limits, "MAX_KEYS", 10**6)
        earlier.setattr(admission, "MAX_COLUMNS", 10**6)
        client = connect(sqlite_ledger)
        for name in "ab":
            report = {"name": name, "inventory": classes, "capabilities": keys(2001)}
            client.update_capabilities(report)
        request = {"query": CLASSES, "hints": keys(2001), "instances": [{"uuid": "u"}]}
        (first,) = hosts_of(client.select_destinations(request))
    client, other = connect(sqlite_ledger), "ab".replace(first, "")
    assert client.claim_alternate("u", other)["host"] == other
    assert "k2000" in client.get_host(other)["capabilities"]


@pytest.mark.parametrize("slip", ["compute-nod-0567", "xompute-node-0567", "compute-node-0567x"])
def test_a_slip_is_found_among_many_names(slip):
    simulation = Simulation({"flavors": {f"compute-node-{n:04}": {} for n in range(1000)}})
    with pytest.raises(errors.NotFound, match="did you mean 'compute-node-0567'"):
        simulation.get_flavor(slip)
