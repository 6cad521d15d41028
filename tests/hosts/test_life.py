"""A host from its first report to its deletion, and the directory that finds it."""

import pytest

from scheduler import Simulation, errors
from tests.support.shapes import ask, free, governed, host, in_order, passing, select, start


@pytest.fixture
def simulation():
    return Simulation({"hosts": in_order("abc", gpus=2)})


def reasons(client):
    return {entry["name"]: entry["disabled"] for entry in client.list_hosts()}


def test_a_disabled_host_takes_nothing_new_and_keeps_its_claims(simulation):
    start(simulation, "u1")
    simulation.disable_host("a", "fan repair")
    assert reasons(simulation) == {"a": "fan repair", "b": None, "c": None}
    assert (passing(simulation, ask()), len(simulation.list_claims("a"))) == (["b", "c"], 1)
    simulation.enable_host("a")
    assert passing(simulation, ask()) == ["a", "b", "c"]
    with pytest.raises(errors.NotFound, match="did you mean 'a'"):
        simulation.disable_host("A", "typo")
    with pytest.raises(errors.InvalidPolicy, match="needs a reason"):
        simulation.disable_host("a", " ")


def test_new_hosts_can_start_disabled(connect, sqlite_ledger):
    connect(sqlite_ledger).update_capabilities(host("old"))
    client = connect(sqlite_ledger, enable_new_hosts=False)
    client.apply({"hosts": [host("declared"), host("vouched")], "disabled": {"vouched": False}})
    for name in ("old", "heard", "heard"):
        client.update_capabilities(host(name, vcpus=8))
    assert reasons(client)["heard"] == "new, and not enabled yet"
    assert passing(connect(sqlite_ledger), ask()) == ["old", "vouched"]
    client.enable_host("heard")
    client.update_capabilities(host("heard"))
    assert passing(client, ask()) == ["heard", "old", "vouched"]


def test_a_drain_says_where_each_would_fit_counting_the_others_and_moves_nothing(simulation):
    simulation.update_capabilities(host("a", gpus=6, instances=["stranger"]))
    for uuid, gpus in {"one": 1, "two": 2, "too": 2, "leaving": 0}.items():
        start(simulation, uuid, gpus=gpus, force_hosts=["a"])
    simulation.begin_move("leaving")
    before = simulation.list_claims()
    rows = {row.pop("instance_uuid"): row for row in simulation.drain_host("a")["instances"]}
    assert [rows[uuid]["fits_on"] for uuid in ("too", "two", "one")] == ["b", "c", None]
    assert "2 short of PGPU" in rows["one"]["refusal"]
    assert rows["leaving"]["refusal"].startswith("is moving to b")
    assert rows["stranger"]["refusal"].startswith("has no claim here")
    assert (simulation.list_claims(), reasons(simulation)["a"]) == (before, "draining")
    assert simulation.begin_move("too")["host"] == "b"


def test_a_drain_keeps_the_reason_that_a_host_has(simulation):
    simulation.disable_host("a", "fan")
    assert simulation.drain_host("a")["instances"] == []
    assert reasons(simulation)["a"] == "fan"


def test_a_host_with_claims_is_deleted_only_with_their_release(ledger, connect):
    client, follower = connect(ledger), connect(ledger)
    pool = governed("a", "b", "c")
    client.apply({"hosts": in_order("abc", gpus=2), "aggregates": {"pool": pool}})
    client.update_capabilities(host("a", gpus=2, capabilities={"rare": 1}, instances=["x"]))
    start(client, "gone", gpus=1, force_hosts=["a"])
    start(client, "stays", gpus=2, force_hosts=["c"])
    client.disable_host("a", "retiring")
    assert passing(follower, ask(gpus=1)) == ["b"]
    with pytest.raises(errors.Conflict, match="a has claims, for gone"):
        client.delete_host("a")
    (warning,) = client.delete_host("a", release_claims=True)["warnings"]
    assert "still reporting" in warning
    for one in (client, follower, connect(ledger)):
        assert list(reasons(one)) == one.get_aggregate("pool")["members"] == ["b", "c"]
        assert [claim["instance_uuid"] for claim in one.list_claims()] == ["stays"]
        assert passing(one, ask(gpus=1, specs={"rare": 2}, hints={"different_host": "x"})) == ["b"]
        assert passing(one, ask(hints={"same_host": "stays"})) == ["c"]
    follower.update_capabilities(host("a", gpus=1))
    back = client.get_host("a")
    assert (free(client, "a"), back["aggregates"], back["disabled"]) == (1, ["pool"], "retiring")
    client.disable_host("b", "never had an agent")
    client.delete_host("b")
    assert client.export()["disabled"] == {"a": "retiring"}


@pytest.mark.parametrize(("deleted", "left"), [("a", "b"), ("b", "a")])
def test_deleting_one_end_of_a_move_settles_it_at_the_other(simulation, deleted, left):
    start(simulation, "u1")
    simulation.begin_move("u1")
    simulation.delete_host(deleted, release_claims=True)
    (claim,) = simulation.list_claims()
    assert (claim["host"], claim["state"], claim["move"]) == (left, "active", None)


def test_an_orphan_is_a_claim_that_its_node_keeps_leaving_out(simulation):
    def report(*instances, after):
        simulation.advance(after)
        simulation.update_capabilities(host("a", instances=instances))
        simulation.update_capabilities(host("b"))
        return [claim["instance_uuid"] for claim in simulation.list_claims(orphans=True)]

    for uuid, name in {"lost": "a", "slow": "a", "unknowable": "b"}.items():
        start(simulation, uuid, force_hosts=[name])
    assert report(after=0) == report(after=299) == []
    assert report("slow", after=1) == ["lost"]
    assert report(after=1000) == ["lost"]
    assert report("lost", "slow", after=1) == []
    assert len(simulation.list_claims()) == 3


def test_claims_are_listed_by_project(simulation):
    for project in ("ml", "web"):
        select(simulation, project, project_id=project)
    assert [claim["instance_uuid"] for claim in simulation.list_claims(project_id="ml")] == ["ml"]


@pytest.fixture
def directory():
    card = {"name": "gpu0", "inventory": {"PGPU": 2}, "traits": ["H100"]}
    hosts = [
        host("a", topology={"rack": "r1"}, capabilities={"load": 0.5}, children=[card]),
        host("b", topology={"rack": "r1"}, capabilities={"load": 3, "cpu": {"flags": ["avx2"]}}),
        host("c", gpus=2, topology={"rack": "r2"}, traits=["SSD"]),
    ]
    simulation = Simulation({"hosts": hosts, "aggregates": {"back": {"hosts": "[bc]"}}})
    start(simulation, "u1", gpus=1, force_hosts=["c"])
    return simulation


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"capabilities": {"load": "< 2"}}, "a"),
        ({"capabilities": {"load": ["> 0", "< 9"], "cpu:flags": "<in> avx"}}, "b"),
        ({"capabilities": {"gpus": "== 1"}}, "c"),
        ({"traits": ["H100"]}, "a"),
        ({"traits": ["!H100", "!SSD"]}, "b"),
        ({"aggregate": "back"}, "bc"),
        ({"topology": {"rack": "r1"}}, "ab"),
        ({"free": {"PGPU": 1}}, "ac"),
        ({"free": {"PGPU": 2}, "aggregate": "back"}, ""),
    ],
)
def test_the_directory(directory, conditions, expected):
    assert "".join(entry["name"] for entry in directory.list_hosts(**conditions)) == expected


@pytest.mark.parametrize(
    ("conditions", "cause"),
    [
        ({"capabilities": {"load": "< low"}}, "needs a number"),
        ({"state": "sick"}, "must be 'up', 'faulty', 'disabled' or 'down'"),
        ({"free": {"gpus": 1}}, "a resource class is written in A-Z"),
    ],
)
def test_a_bad_search(directory, conditions, cause):
    with pytest.raises(errors.InvalidRequest, match=cause):
        directory.list_hosts(**conditions)


def test_the_directory_shows_the_age_of_each_report(directory):
    for name, seconds in {"a": 100, "b": 7}.items():
        directory.update_capabilities(host(name))
        directory.advance(seconds)
    ages = [(entry["report_age"], entry["up"]) for entry in directory.list_hosts()]
    assert ages == [(107, False), (7, True), (None, True)]


def test_an_aggregate_that_is_not_there_is_not_found(directory):
    with pytest.raises(errors.NotFound, match="did you mean 'back'"):
        directory.list_hosts(aggregate="bak")


def test_a_host_is_in_the_worst_state_that_applies():
    broken = {"children": [{"name": "gpu0", "inventory": {"PGPU": 1}, "fault": "hot"}]}
    pool = {"name": "ceph", "shares_with": ["default"]}
    hosts = [host("up"), host("faulty", **broken), host("disabled", **broken), pool]
    cloud = Simulation({"hosts": hosts, "disabled": {"disabled": "fan", "down": "fan"}})
    cloud.update_capabilities(host("down", **broken))
    cloud.advance(90)
    for state in ("faulty", "disabled", "down"):
        assert [(h["name"], h["state"]) for h in cloud.list_hosts(state=state)] == [(state, state)]
    assert cloud.status()["hosts"] == {"up": 1, "faulty": 1, "disabled": 1, "down": 1}
    assert cloud.summarize_fleet()["hosts"] == cloud.status()["hosts"]


def test_a_fault_is_logged_once_when_it_comes_and_once_when_it_goes(caplog):
    caplog.set_level("INFO")
    cloud = Simulation()
    for load, fault in enumerate(["", "hot", "hot", ""]):
        card = {"name": "gpu0", "inventory": {"PGPU": 1}, "fault": fault}
        cloud.update_capabilities(host("h", children=[card], capabilities={"load": load}))
    assert [line for line in caplog.messages if "gpu0" in line] == [
        "h/gpu0 has failed: hot",
        "h/gpu0 is no longer faulty",
    ]


def test_a_drain_tells_an_instance_that_has_moved_from_a_stranger():
    cloud = Simulation({"hosts": [host("b")]})
    cloud.update_capabilities(host("a", instances=["moved", "stranger"]))
    select(cloud, "moved", force_hosts=["b"], project_id="ml")
    assert cloud.get_host("a")["unclaimed"] == ["moved", "stranger"]
    assert [(one["project_id"], one["refusal"]) for one in cloud.drain_host("a")["instances"]] == [
        ("ml", "has its claim on b, but is still listed here"),
        (None, "has no claim here, so its size is unknown"),
    ]
