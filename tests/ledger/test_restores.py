"""Backups as the docs take them, and a ledger that goes back under running workers."""

import contextlib
import shutil

import pytest

from scheduler import Client, _config, errors
from scheduler._ledger import schema
from scheduler._ledger.databases.database import Database
from scheduler._service.service import Service
from tests.support import plugins
from tests.support.documents import run_as_documented
from tests.support.ledgers import contents, fill, migrate, server_of
from tests.support.servers import PostgreSQL
from tests.support.shapes import ask, free, host, in_order, passing, refusal, select, start


def restored(ledger, request, folder):
    if ledger.startswith("sqlite"):
        url = f"sqlite:///{folder}/restored.db"
    else:
        url = server_of(ledger, request).new_database()
    run_as_documented("Restoring", url, folder)
    return url


def test_a_backup_of_a_ledger_in_use_is_restored_whole(ledger, connect, request, tmp_path):
    client = connect(ledger)
    fill(client)
    backed_up = contents(client)
    run_as_documented("Backing up", ledger, tmp_path)
    client.release("running")
    client = connect(restored(ledger, request, tmp_path))
    assert contents(client) == backed_up
    start(client, "RUNNING", gpus=1)
    client.end_lease("active")
    assert [event["cursor"] for event in client.list_lease_events()] == [1, 2]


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
    assert "no host is known" in str(refusal(client, ask()))
    assert "Reading the ledger afresh" in caplog.text


def test_an_event_with_a_cursor_that_was_undone_is_sent(ledger, connect, back_up):
    client, sent = connect(ledger), []
    client.apply({"hosts": [host("h")]})
    go_back = back_up()
    with contextlib.closing(Service(ledger, _config.settings(_config.load(())), {})) as worker:
        for name in ("lost", "kept"):
            go_back()
            client.create_lease(ask(), "now", "1h", id=name)
            worker.run_periodic_tasks()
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
    refusal(client, ask(gpus=1), errors.Unavailable)
    client.update_capabilities(report)
    assert (free(client, "h"), client.list_claims()) == (0, [])
    refusal(client, ask(gpus=1))


def test_a_restored_host_takes_nothing_until_it_reports(ledger, connect, request, tmp_path):
    client = connect(ledger)
    client.apply({"hosts": [host("declared")]})
    client.update_capabilities(host("h", gpus=2))
    run_as_documented("Backing up", ledger, tmp_path)
    assert connect(ledger).explain(ask(gpus=1))["ranked"], "the original is not in doubt"
    url = restored(ledger, request, tmp_path)

    caller = connect(url)
    assert "not reported yet" in str(refusal(caller, ask(gpus=1), errors.Unavailable))
    assert select(caller)["host"] == "declared"
    refusal(connect(url), ask(gpus=1), errors.Unavailable)
    connect(url).update_capabilities(host("h", gpus=2, used={"PGPU": 1}))
    assert select(caller, gpus=1)["host"] == "h"
    refusal(connect(url), ask(gpus=1))


def test_a_backup_that_is_written_over_the_same_file_is_noticed(sqlite_ledger, connect, tmp_path):
    with Client(connection=sqlite_ledger) as client:
        client.update_capabilities(host("h"))
        run_as_documented("Backing up", sqlite_ledger, tmp_path)
    (tmp_path / "ledger.db").write_bytes((tmp_path / "backup.db").read_bytes())
    refusal(connect(sqlite_ledger), ask(), errors.Unavailable)


def test_one_file_under_two_names_is_no_copy(sqlite_ledger, connect, tmp_path):
    connect(sqlite_ledger).update_capabilities(host("h"))
    (tmp_path / "alias").symlink_to(tmp_path)
    assert select(connect(f"sqlite:///{tmp_path}/alias/ledger.db"))["host"] == "h"


class Standby(PostgreSQL):
    """Has what its primary had when it began."""

    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def prepare(self):
        super().prepare()
        shutil.rmtree(self.folder / "data")
        copy = self.command[0].with_name("pg_basebackup")
        self.run(copy, "-D", "data", "-d", self._primary.url, "--checkpoint=fast", "--no-sync")
        (self.folder / "data/standby.signal").touch()


def test_a_promoted_standby_waits_for_reports_also_under_a_plain_login(connect):
    with PostgreSQL() as primary:
        primary.execute("CREATE ROLE plain LOGIN")
        primary.execute("CREATE DATABASE ledger OWNER plain")

        def on(server):
            return f"{server.url}/ledger".replace("test@", "plain@")

        migrate(on(primary))
        connect(on(primary)).update_capabilities(host("h"))
        with Standby(primary) as standby:
            assert connect(on(standby)).get_host("h")["up"]
            standby.execute("SELECT pg_promote()")
            client = connect(on(standby))
            refusal(client, ask(), errors.Unavailable)
            client.update_capabilities(host("h"))
            assert select(client)["host"] == "h"


def test_what_was_heard_since_a_restore_counts_for_one_that_notices_late(ledger, connect, back_up):
    idle, node = connect(ledger), connect(ledger)
    for name in "ab":
        node.update_capabilities(host(name))
    go_back = back_up()
    select(idle)
    go_back()
    node.update_capabilities(host("b"))
    assert passing(idle, ask()) == ["b"]
