"""Large writes, long lives and interruptions, on the connection that a ledger keeps."""

import contextlib
import gc
from unittest.mock import Mock

import pytest

from scheduler import Client, Simulation, _config, errors
from scheduler._ledger.ledger import Ledger
from scheduler._model.context import ABANDONED, TRIES
from scheduler._service.service import Service
from tests.support.leases import Clocked
from tests.support.ledgers import execute
from tests.support.shapes import ask, free, host, select, start

ROOMY = host("h", vcpus=10**4, ram=10**8)
ADMIN = {"roles": ["admin"], "is_admin": True}


def count(ledger, table):
    return execute(ledger, f"SELECT count(*) FROM {table}")[0][0]


def test_more_claims_than_a_statement_takes_change_at_once(ledger, connect):
    client = connect(ledger)
    uuids = [f"{number} \"\\{{,}}' NULL" for number in range(600)]
    client.update_capabilities(ROOMY)
    client.select_destinations(ask(*uuids))
    client.update_capabilities(ROOMY | {"instances": uuids[1:]})
    states = {claim["instance_uuid"]: claim["state"] for claim in connect(ledger).list_claims()}
    assert states == dict.fromkeys(uuids, "active") | {uuids[0]: "pending"}
    client.delete_host("h", release_claims=True)
    assert count(ledger, "claims") == 0


def test_what_is_read_ahead_is_of_this_call(ledger, connect):
    connect(ledger).apply({"hosts": [host("h", gpus=1)]})
    with contextlib.closing(Service(ledger, _config.settings(_config.load(())), {})) as worker:

        def send(uuid, **context):
            context |= ADMIN | {"request_id": "req-twice"}
            return worker.call(context, None, "select_destinations", {"request": ask(uuid, gpus=1)})

        send("first", **{TRIES: ["a"], ABANDONED: ["late"]})
        with pytest.raises(errors.NoValidHost) as refused:
            send("second", **{TRIES: ["b"]})
        assert "req-twice" not in str(refused.value)
        with pytest.raises(errors.Unavailable, match="abandoned"):
            send("third", **{TRIES: ["c", "late"]})
    assert connect(ledger).why("req-twice")["instance_uuid"] == "first"


def test_decisions_that_grew_old_together_go_a_few_at_a_time(ledger):
    clock = [1_900_000_000.0]
    with Clocked(ledger, clock, decision_retention=60, claim_timeout=10**6) as client:
        client.apply({"hosts": [ROOMY]})
        for _ in range(499):
            select(client)
        clock[0] += 61
        select(client, "new")
        assert 1 < count(ledger, "decisions") < 500
        for _ in range(100):
            select(client)
        assert count(ledger, "decisions") == count(ledger, "choices") == 101
        assert client.why("new")["host"] == "h"


def test_of_many_claims_just_those_expire_whose_time_is_up():
    simulation = Simulation({"hosts": [ROOMY]}, claim_timeout=100)
    for number in range(40):
        (select if number % 3 else start)(simulation, f"{number:02}")
        simulation.advance(1)
    simulation.advance(85)
    left = [int(claim["instance_uuid"]) for claim in simulation.list_claims()]
    assert left == [number for number in range(40) if number > 25 or number % 3 == 0]


def test_a_restart_keeps_apart_claims_that_are_nearly_alike(sqlite_ledger, connect):
    client = connect(sqlite_ledger)
    client.apply({"hosts": [host("a"), host("b")]})
    for name, vcpus, ram in [("a", 1, 2), ("b", 1, 2), ("a", 2, 1), ("b", 0, 1), ("b", 1, 0)]:
        select(client, vcpus=vcpus, ram=ram, force_hosts=[name], project_id=f"p{vcpus}")
    assert connect(sqlite_ledger).list_claims() == client.list_claims()


@pytest.mark.parametrize("table", ["hosts", "claims"])
def test_a_read_that_breaks_off_leaves_nothing_behind(ledger, connect, table):
    writer, newcomer = connect(ledger), connect(ledger)
    writer.apply({"hosts": [host(name, gpus=2) for name in "abcd"]})
    writer.select_destinations(ask(count=4))
    column = "body" if table == "hosts" else "allocations"
    execute(ledger, f"UPDATE {table} SET {column} = replace({column}, '{{', '<')")
    with pytest.raises(errors.Unavailable, match="damaged") as kept_alive:
        newcomer.list_claims()
    assert kept_alive.traceback
    assert gc.isenabled()
    execute(ledger, f"UPDATE {table} SET {column} = replace({column}, '<', '{{')")
    select(newcomer, gpus=1, force_hosts=["a"])
    assert free(writer, "a") == 1


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        Simulation({"hosts": [host("h")]})
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("empty", ["postgresql"], indirect=True)
def test_the_answer_to_an_interrupted_call_reaches_no_other(ledger, connect, monkeypatch):
    client = connect(ledger)
    client.apply({"hosts": [host("h", gpus=1)]})
    with monkeypatch.context() as interrupted:
        interrupted.setattr("select.poll", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            client.list_claims()
    select(connect(ledger), gpus=1)
    assert free(client, "h") == 0


def test_large_requests_push_out_small_ones_as_fast_as_they_come(ledger, connect):
    client = connect(ledger, max_decisions=120)
    client.apply({"hosts": [ROOMY]})
    for _ in range(120):
        select(client)
    for _ in range(2):
        client.select_destinations(ask(count=60))
        assert count(ledger, "choices") == 120


@pytest.mark.parametrize("empty", ["postgresql"], indirect=True)
def test_a_server_that_ends_a_transaction_is_quoted(ledger, connect):
    connect(ledger)
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with (
        contextlib.closing(Ledger(ledger)) as opened,
        pytest.raises(errors.Unavailable, match="administrator command"),
        opened.session(locked=True) as session,
    ):
        execute(ledger, f"SELECT pg_terminate_backend(pid, 5000) {others}")
        session.events.newest()


@pytest.mark.parametrize("scheme", ["postgresql+psycopg2", "mysql+mysqldb", "sqlite+aiosqlite"])
def test_another_driver_is_refused_by_name(scheme):
    place = "/x.db" if "sqlite" in scheme else "127.0.0.1:1/x"
    with pytest.raises(errors.InvalidConfig, match="only the driver"):
        Client(connection=f"{scheme}://{place}")
