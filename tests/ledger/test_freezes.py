"""A database server that freezes, and a worker that freezes while it holds the lock."""

import contextlib
import struct

import psutil
import pytest

from scheduler import errors
from scheduler._ledger.databases import database
from scheduler._ledger.databases.database import Database
from tests.support.ledgers import server_of
from tests.support.shapes import free, host, select, start
from tests.support.waiting import wait_until

on_servers = pytest.mark.parametrize("empty", ["postgresql", "mariadb"], indirect=True)


@contextlib.contextmanager
def frozen(server):
    parent = psutil.Process(server.process.pid)
    with contextlib.ExitStack() as thaw:
        parent.suspend()
        thaw.callback(parent.resume)
        for child in parent.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.suspend()
                thaw.callback(child.resume)
        wait_until(lambda: parent.status() == psutil.STATUS_STOPPED)
        yield


@on_servers
def test_a_call_on_a_frozen_server_ends_and_the_next_is_served(
    ledger, connect, request, monkeypatch
):
    server = server_of(ledger, request)
    connect(ledger).apply({"hosts": [host("h", gpus=2)]})
    monkeypatch.setattr(database, "_ANSWER_WAIT_S", 1)
    client = connect(f"{ledger}?connect_timeout=2")
    start(client, "u1", gpus=1)
    with frozen(server), pytest.raises(errors.Unavailable, match=r"timeout|timed out"):
        select(client, gpus=1)
    assert free(client, "h") == 1


def between_statements(driver):
    pass


def halfway_through_a_statement(driver):
    if hasattr(driver, "pgconn"):
        # As when several rows are inserted: the server waits for the end of the pipeline.
        driver.pgconn.enter_pipeline_mode()
        driver.pgconn.send_query_params(b"SELECT 1", None)
        driver.pgconn.send_flush_request()
        driver.pgconn.flush()
    else:
        driver._sock.sendall(struct.pack("<I", 100) + b"\x03SELECT")


def halfway_through_a_result(driver):
    if hasattr(driver, "pgconn"):
        driver.pgconn.send_query(b"SELECT repeat('x', 100000) FROM generate_series(1, 500)")
    else:
        driver._execute_command(3, "SELECT repeat('x', 100000) FROM seq_1_to_500")


@on_servers
@pytest.mark.parametrize(
    "freeze", [between_statements, halfway_through_a_statement, halfway_through_a_result]
)
def test_the_lock_is_taken_from_a_frozen_worker(ledger, connect, monkeypatch, freeze):
    connect(ledger).apply({"hosts": [host("h", gpus=1)]})
    monkeypatch.setattr(database, "_LOCK_WAIT_S", 1)
    client = connect(ledger)
    monkeypatch.setattr(database, "_IDLE_IN_LONG_WORK_S", 1)

    def is_served():
        with contextlib.suppress(errors.Unavailable):
            return select(client, "u1", gpus=1)

    with contextlib.closing(Database(ledger)) as theirs, theirs.connect() as connection:
        connection.exec_driver_sql("SELECT * FROM head FOR UPDATE")
        freeze(connection.connection.driver_connection)
        try:
            # MariaDB's own timeouts begin at 30 s.
            assert wait_until(is_served, seconds=20)["host"] == "h"
        finally:
            connection.invalidate()
