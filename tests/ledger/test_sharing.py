"""Several processes' worth of memory on one ledger, on each database."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from scheduler import errors
from scheduler._ledger import schema
from scheduler._ledger.databases.database import Database
from scheduler._ledger.ledger import Ledger
from scheduler._ledger.tables import log
from scheduler._ledger.tables.leases import Leases
from scheduler._ledger.upgrade import stored_format, upgrade
from tests.support import plugins
from tests.support.ledgers import execute
from tests.support.shapes import (
    ask,
    free,
    governed,
    host,
    in_order,
    passing,
    select,
    start,
)
from tests.support.trees import pool


def everything(client):
    hosts = [client.get_host(entry["name"]) for entry in client.list_hosts()]
    for entry in hosts:
        del entry["report_age"]
    return hosts, client.list_claims(), passing(client, {"flavor": "m1"}), client.export()


def test_the_migrations_build_the_schema(ledger):
    with contextlib.closing(Database(ledger)) as database:
        assert upgrade(database) == (schema.FORMAT, schema.FORMAT)
        with database.connect() as connection:
            assert stored_format(connection) == schema.FORMAT
            assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_follower_and_a_newcomer_see_all_that_the_writer_does(ledger, connect):
    writer, follower = connect(ledger), connect(ledger)
    assert follower.list_hosts() == []
    names = ["gpu01", "GPU01", "gpu01 ", "графика 🚀", "o'brien%"]
    writer.apply(
        {
            "hosts": [host(name, gpus={"total": 2, "step_size": 0.25}) for name in names],
            "stacks": {"s": {"filters": [{"name": f"{plugins.MODULE}.RoleFilter", "key": "k"}]}},
            "aggregates": {"any": {"hosts": "*", "stack": "s", "accepts": {}}},
            "flavors": {"m1": {"vcpus": 1, "extra_specs": {"gpus": "0.25"}}},
            "disabled": {"GPU01": "nul \0 inside"},
        }
    )
    writer.update_capabilities(host("counted", capabilities={"gpus": 2}, used={"VCPU": 3}))
    answer = writer.select_destinations(ask(*names, gpus=0.25))
    assert follower.select_destinations(ask(*names, gpus=0.25)) == answer
    writer.confirm(names[0])
    writer.release(names[1])
    writer.claim_alternate(names[2], "o'brien%")
    assert len(writer.list_claims()) == 4
    assert everything(follower) == everything(connect(ledger)) == everything(writer)


@pytest.fixture
def rivals(ledger, connect):
    """Two clients, where `plugins.interruptions` run between one's choosing and its commit."""
    ours, theirs = connect(ledger), connect(ledger)
    stack = {"filters": [f"{plugins.MODULE}.Interrupted"], "weighers": ["RAMWeigher"]}
    ours.apply({"hosts": in_order("ab", gpus=1), "stacks": {"default": stack}})
    return ours, theirs


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda rival: select(rival, "theirs", gpus=1),
        lambda rival: rival.update_capabilities(host("a", gpus=1, used={"PGPU": 1})),
        lambda rival: rival.apply({"disabled": {"a": "repair"}}),
        lambda rival: rival.apply({"aggregates": {"private": governed("a")}}),
    ],
    ids=["claim", "report", "disabling", "routing"],
)
def test_a_choice_that_went_stale_before_its_commit_is_made_again(rivals, meanwhile):
    ours, theirs = rivals
    plugins.interruptions.append(lambda: meanwhile(theirs))
    assert select(ours, "ours", gpus=1)["host"] == "b"


@pytest.mark.parametrize(
    ("policy", "theirs_on", "ours_on"), [("anti-affinity", "a2", "b"), ("affinity", "b", "b")]
)
def test_a_member_placed_meanwhile_on_another_host_is_heeded(rivals, policy, theirs_on, ours_on):
    ours, theirs = rivals
    racks = {"a": "r1", "a2": "r1", "b": "r2"}
    theirs.apply({"hosts": [h | {"topology": {"rack": racks[h["name"]]}} for h in in_order(racks)]})
    group = {"name": "g", "policy": policy, "level": "rack"}
    plugins.interruptions.append(lambda: select(theirs, group=group, force_hosts=[theirs_on]))
    assert select(ours, group=group)["host"] == ours_on


def test_a_pool_emptied_meanwhile_from_another_host_is_heeded(rivals, ledger, connect):
    ours, theirs = rivals
    theirs.apply({"hosts": [pool("net", "default", IPV4_ADDRESS=1)]})
    address = {"resources:IPV4_ADDRESS": 1}
    plugins.interruptions.append(lambda: select(theirs, specs=address, force_hosts=["b"]))
    with pytest.raises(errors.NoValidHost, match="short of IPV4_ADDRESS"):
        select(ours, specs=address)
    assert free(connect(ledger), "net", "IPV4_ADDRESS") == 0


def test_one_request_sent_to_two_workers_at_once_makes_one_claim(rivals):
    ours, theirs = rivals
    start(theirs, "leaving", gpus=1)
    answers = []

    def meanwhile():
        theirs.release("leaving")  # so that the rival chooses another host than we did
        answers.append(select(theirs, "u1", gpus=1))

    plugins.interruptions.append(meanwhile)
    assert [select(ours, "u1", gpus=1)] == answers
    assert len(ours.list_claims()) == 1


def test_a_worker_that_is_further_behind_than_the_log_reads_everything(
    ledger, connect, monkeypatch
):
    monkeypatch.setattr(log, "REVISIONS_KEPT", 10)
    busy, asleep = connect(ledger), connect(ledger)
    busy.apply({"hosts": [host("h", gpus=200, vcpus=200, ram=10**6)]})
    start(asleep, "gone", gpus=5)
    busy.release("gone")
    for _ in range(100):
        select(busy, gpus=1)
    assert execute(ledger, "SELECT count(DISTINCT revision) FROM changes")[0][0] < 20
    assert free(asleep, "h") == 100


def test_a_writer_keeps_every_other_out_but_no_reader(ledger, monkeypatch):
    monkeypatch.setattr("scheduler._ledger.databases.database._LOCK_WAIT_S", 1)
    with (
        contextlib.closing(Ledger(ledger)) as first,
        contextlib.closing(Ledger(ledger)) as second,
        first.session(locked=True),
    ):
        with second.session() as reading:
            assert reading.revision == 0
        with pytest.raises(errors.Unavailable, match=r"(?i)lock"), second.session(locked=True):
            pass


@pytest.fixture
def after_reading_claims(monkeypatch):
    """What is put in this list happens, last first, between a newcomer's claims and its hosts."""
    actions, live = [], Leases.live

    def interrupted(leases):
        while actions:
            actions.pop()()
        return live(leases)

    monkeypatch.setattr(Leases, "live", interrupted)
    return actions


def test_what_is_written_while_a_newcomer_reads_the_tables_is_not_lost(
    ledger, connect, after_reading_claims
):
    writer, newcomer = connect(ledger), connect(ledger)
    writer.apply({"hosts": [host("h", gpus=2)]})
    start(writer, "leaves", gpus=1)
    after_reading_claims += [
        lambda: writer.release("leaves"),
        lambda: start(writer, "comes", gpus=1),
    ]
    assert [claim["instance_uuid"] for claim in newcomer.list_claims()] == ["comes"]


def test_a_failed_write_is_an_outage_and_leaves_memory_as_the_ledger_is(ledger, connect):
    client = connect(ledger)
    client.apply({"hosts": [host("h", gpus=1)]})
    execute(ledger, "ALTER TABLE changes RENAME TO away")
    with pytest.raises(errors.Unavailable):
        select(client, gpus=1)
    execute(ledger, "ALTER TABLE away RENAME TO changes")
    assert (free(client, "h"), connect(ledger).list_claims()) == (1, [])


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_a_server_needs_db_upgrade_and_may_restart_under_a_client(kind, request, connect):
    server = request.getfixturevalue(kind)
    url = server.new_database()
    with pytest.raises(errors.InvalidConfig, match="run 'scheduler db upgrade'"):
        connect(url)
    with contextlib.closing(Database(url)) as database:
        assert upgrade(database) == (0, schema.FORMAT)
    asks_meanwhile, sleeps_through = connect(url), connect(url)
    asks_meanwhile.apply({"hosts": [host("h", gpus=2)]})
    start(sleeps_through, "u1", gpus=1)
    server.stop()
    try:
        with pytest.raises(errors.Unavailable, match="cannot be used"):
            select(asks_meanwhile, gpus=1)
    finally:
        server.start()
    assert free(asks_meanwhile, "h") == free(sleeps_through, "h") == 1


def test_several_may_create_one_sqlite_file_at_once(sqlite_ledger, connect):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: connect(sqlite_ledger).apply({"hosts": [host(n)]}), "abcd"))
    assert len(connect(sqlite_ledger).list_hosts()) == 4


def test_a_host_deleted_while_a_newcomer_reads_the_tables_takes_its_claims_along(
    ledger, connect, after_reading_claims
):
    writer, newcomer = connect(ledger), connect(ledger)
    writer.apply({"hosts": [host("doomed"), host("h")]})
    start(writer, "early", force_hosts=["doomed"])
    after_reading_claims += [
        lambda: writer.delete_host("doomed", release_claims=True),
        lambda: start(writer, "late", force_hosts=["doomed"]),
    ]
    assert (newcomer.list_claims(), after_reading_claims) == ([], [])
    assert passing(newcomer, ask()) == ["h"]


def test_the_record_of_decisions_is_bounded(ledger, connect):
    client = connect(ledger, max_decisions=25)
    client.apply({"hosts": [host("h", vcpus=1000, ram=10**6)]})
    for call in range(10):
        client.select_destinations(ask(*(f"u{call}-{n}" for n in range(10))))
    assert client.why("u7-0")["host"] == "h"
    with pytest.raises(errors.NotFound, match="the last 25 are kept"):
        client.why("u6-9")
    counts = [execute(ledger, f"SELECT count(*) FROM {name}") for name in ("decisions", "choices")]
    assert counts == [[(3,)], [(30,)]]
