"""Backups as the docs take them, and a ledger that goes back under running workers."""

import contextlib

import pytest

from scheduler import _config, errors
from scheduler._ledger import schema
from scheduler._ledger.databases.database import Database
from scheduler._service.service import Service
from tests.support import plugins
from tests.support.documents import run_as_documented
from tests.support.ledgers import contents, fill, server_of
from tests.support.shapes import ask, free, host, in_order, refusal, select, start


def test_a_backup_of_a_ledger_in_use_is_restored_whole(ledger, connect, request, tmp_path):
    client = connect(ledger)
    fill(client)
    backed_up = contents(client)
    run_as_documented("Backing up", ledger, tmp_path)
    client.release("running")
    if ledger.startswith("sqlite"):
        url = f"sqlite:///{tmp_path}/restored.db"
    else:
        url = server_of(ledger, request).new_database()
    run_as_documented("Restoring", url, tmp_path)
    restored = connect(url)
    assert contents(restored) == backed_up
    start(restored, "RUNNING", gpus=1)
    restored.end_lease("active")
    assert [event["cursor"] for event in restored.list_lease_events()] == [1, 2]


@pytest.fixture
def back_up(ledger):
    """Returns what takes the ledger back to that moment, as a failover would."""
    tables = schema.metadata.tables.values()
    with contextlib.closing(Database(ledger)) as database:

        def back_up():
            with database.connect() as connection:
                rows = {t: connection.execute(t.select()).mappings().all() for t in tables}
            return lambda: go_back(rows)

        def go_back(rows):
            with database.connect(writing=True) as connection:
                for table in tables:
                    connection.execute(table.delete())
                    if rows[table]:
                        connection.execute(table.insert(), rows[table])
                connection.commit()

        yield back_up


@pytest.mark.parametrize("written_since", [1, 2, 3], ids=["fewer", "as many", "more"])
def test_a_worker_forgets_a_history_that_was_undone(ledger, connect, back_up, written_since):
    ours, theirs = connect(ledger), connect(ledger)
    ours.apply({"hosts": in_order("ab", gpus=1)})
    go_back = back_up()
    start(ours, "lost", gpus=1, force_hosts=["b"])
    go_back()
    select(theirs, gpus=1, force_hosts=["a"])
    for _ in range(written_since - 1):
        select(theirs)
    assert select(ours, gpus=1)["host"] == "b"
    assert ours.list_claims() == theirs.list_claims()


def test_a_history_that_goes_on_is_not_read_afresh(ledger, connect, caplog):
    ours, theirs = connect(ledger), connect(ledger)
    for client in (ours, ours, theirs, ours, theirs, theirs):
        client.apply({"hosts": [host("h")]})
        select(client)
    assert "afresh" not in caplog.text


def test_a_choice_from_an_undone_history_is_not_committed(ledger, connect, back_up, caplog):
    client = connect(ledger)
    client.apply({"stacks": {"default": {"filters": [f"{plugins.MODULE}.Interrupted"]}}})
    go_back = back_up()
    client.update_capabilities(host("lost"))
    plugins.interruptions.append(go_back)
    refusal(client, ask(), errors.Unavailable)
    assert "Reading the ledger afresh" in caplog.text
    refusal(client, ask())


def test_an_event_with_a_cursor_that_was_undone_is_sent(ledger, connect, back_up):
    client, sent = connect(ledger), []
    client.apply({"hosts": [host("h")]})
    go_back = back_up()
    with contextlib.closing(Service(ledger, _config.settings(_config.load(())), {})) as worker:
        for name in ("lost", "kept"):
            go_back()
            client.create_lease(ask(), "now", "1h", id=name)
            worker.tend()
            while worker.send_events(sent.append):
                pass
    assert [(e["cursor"], e["lease"]["id"]) for e in sent] == [(1, "lost"), (1, "kept")]


def test_a_nodes_next_report_protects_an_instance_whose_claim_was_lost(ledger, connect, back_up):
    client = connect(ledger)
    client.update_capabilities(host("h", gpus=1, instances=[]))
    go_back = back_up()
    start(client, "lost", gpus=1)
    report = host("h", gpus=1, used={"PGPU": 1}, instances=["lost"])
    client.update_capabilities(report)
    go_back()
    assert free(client, "h") == 1
    client.update_capabilities(report)
    assert (free(client, "h"), client.list_claims()) == (0, [])
