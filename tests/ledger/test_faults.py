"""A ledger that is full, read-only, damaged, another program's or too new."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from scheduler import Client, errors
from tests.support.cloud import SCHEDULER
from tests.support.ledgers import configure, execute, fill, migrate
from tests.support.shapes import ROOT, free, host, select, start


@pytest.fixture
def file(tmp_path, sqlite_ledger):
    """A ledger with something in it, which nothing has open."""
    with Client(connection=sqlite_ledger) as client:
        fill(client)
    return tmp_path / "ledger.db"


@pytest.fixture
def refuses(run, tmp_path):
    """Checks that commands fail in one line, with the ledger's name and these words."""

    def refuses(url, *words, commands=("claim list", "select --vcpus 1", "db upgrade")):
        configure(tmp_path, url)
        for command in commands:
            status, output, message = run(*command.split())
            assert (status, output, message.count("\n")) == (4, "", 1)
            assert message.startswith("scheduler: Unavailable: the ledger at ")
            assert [word for word in (url.rpartition("/")[2], *words) if word not in message] == []

    return refuses


def in_a_process(code, *arguments):
    """For limits and a user, which hold for a whole process. Returns what the code prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


FILLS_THE_DISK = """
import itertools, json, resource, sys
from scheduler import Client, errors

_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
answered, messages = [], []

def claim(client, uuid):
    client.select_destinations({"flavor": {"memory_mb": 1}, "instances": [{"uuid": uuid}]})
    answered.append(uuid)

def until_full(room, action):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, most))
    try:
        for number in range(1000):
            action(f"{room}-{number}")
    except errors.Unavailable as problem:
        messages.append(str(problem))
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))

for room in (0, 50_000):
    until_full(room, lambda _: Client(connection=sys.argv[1]))
client = Client(connection=sys.argv[1])
client.apply({"hosts": [{"name": "h", "inventory": {"MEMORY_MB": 10_000}}]})
for room in (0, 500_000, 1_000_000):
    until_full(room, lambda uuid: claim(client, uuid))
    claim(client, f"{room}-with-room")
print(json.dumps([answered, [c["instance_uuid"] for c in client.list_claims()], messages]))
"""


def test_a_full_disk_is_an_outage_that_loses_nothing(sqlite_ledger, connect):
    answered, remembered, messages = in_a_process(FILLS_THE_DISK, sqlite_ledger)
    stored = [claim["instance_uuid"] for claim in connect(sqlite_ledger).list_claims()]
    assert sorted(answered) == remembered == stored
    assert len(answered) > 10
    assert [sqlite_ledger in message and "has room" in message for message in messages] == [
        True
    ] * 5
    assert execute(sqlite_ledger, "PRAGMA integrity_check") == [("ok",)]


WRITES_AS_A_USER = """
import json, os, sys
from scheduler import Client, errors

fleet = {"hosts": [{"name": "new"}]}
Client(connection="sqlite://").apply(fleet)  # imports all, while that is allowed
if os.geteuid() == 0:
    os.setuid(65534)
messages = []
for path in sys.argv[1:]:
    try:
        Client(connection=f"sqlite:///{path}").apply(fleet)
    except errors.Unavailable as problem:
        messages.append(str(problem))
print(json.dumps(messages))
"""


def test_a_file_or_a_folder_that_is_read_only(file):
    # Not under pytest's folder, which other users cannot enter.
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        copies = []
        for folder_mode, file_mode in [(0o777, 0o444), (0o555, 0o666), (0o777, 0o000)]:
            copies.append(copy := Path(name, f"{folder_mode:o}-{file_mode:o}", "ledger.db"))
            copy.parent.mkdir()
            copy.write_bytes(file.read_bytes())
            copy.chmod(file_mode)
            copy.parent.chmod(folder_mode)
        for copy, message in zip(copies, in_a_process(WRITES_AS_A_USER, *copies), strict=True):
            assert str(copy) in message
            assert "let this user write to it" in message
            copy.chmod(0o444)
            assert copy.read_bytes() == file.read_bytes()


def test_a_missing_folder_is_not_made(tmp_path, refuses):
    refuses(f"sqlite:///{tmp_path}/unmounted/ledger.db", "its folder must exist")
    assert not (tmp_path / "unmounted").exists()


def scribble_on_the_claims(file):
    ((page,),) = execute(
        f"sqlite:///{file}", "SELECT rootpage FROM sqlite_master WHERE name = 'claims'"
    )
    with file.open("r+b") as opened:
        opened.seek((page - 1) * 4096)
        opened.write(b"\xff" * 4096)


def replacing(old, new):
    return lambda file: file.write_bytes(file.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.write_text("somebody's notes" * 10), "not a database"),
        (lambda file: os.truncate(file, file.stat().st_size // 2), "malformed"),
        (scribble_on_the_claims, "malformed"),
        (replacing(b"CREATE TABLE hosts", b"CREATE \xffABLE hosts"), "its schema is not text"),
        (replacing(b'"inventory"', b'"inv\xffntory"'), "decode to UTF-8 column 'body')"),
    ],
    ids=["text", "truncated", "pages", "schema", "bytes"],
)
def test_a_damaged_file_is_left_as_it_is(file, sqlite_ledger, refuses, damage, cause):
    damage(file)
    before = file.read_bytes()
    refuses(sqlite_ledger, cause, "restore a backup", commands=["claim list", "select --vcpus 1"])
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "command", "cause"),
    [
        ("UPDATE hosts SET body = '{'", "host list", "HostRecord that begins '{'"),
        ("UPDATE policies SET body = ''", "export", "Policy"),
        ("UPDATE leases SET body = '{}'", "host list", "Lease"),
        ("UPDATE claims SET allocations = '[]'", "claim list", "allocation"),
        ("UPDATE claims SET expires_at = 'soon'", "claim list", "expires_at"),
        ("UPDATE contacts SET body = x'00'", "host list", "Contact"),
        ("UPDATE events SET body = '7'", "lease events", "Event"),
        ("UPDATE decisions SET body = '{'", "why running", "Decision"),
        ("UPDATE head SET revision = 'x'", "host list", "does not hold numbers"),
        ("DELETE FROM head", "db upgrade", "head has 0 rows"),
        ("DELETE FROM alembic_version", "db upgrade", "does not hold its format"),
        ("DROP TABLE alembic_version", "host list", "does not hold its format"),
        ("DROP TABLE claims", "host list", "no such table: claims"),
    ],
)
def test_a_damaged_row_is_named(file, sqlite_ledger, refuses, damage, command, cause):
    execute(sqlite_ledger, damage)
    before = file.read_bytes()
    refuses(sqlite_ledger, "is damaged", cause, "restore a backup", commands=[command])
    assert file.read_bytes() == before


def test_damage_under_a_client_is_an_outage_until_it_is_mended(ledger, connect):
    writer, follower = connect(ledger), connect(ledger)
    follower.apply({"hosts": [host("h", gpus=2)]})
    start(writer, "u1", gpus=1)
    ((body,),) = execute(ledger, "SELECT body FROM changes WHERE kind = 'claimed'")
    rewrite = "UPDATE changes SET body = :body WHERE kind = 'claimed'"
    execute(ledger, rewrite, body=body[:-9])
    with pytest.raises(errors.Unavailable, match=r"damaged \(the Claim that begins"):
        select(follower, gpus=1)
    execute(ledger, rewrite, body=body)
    assert free(follower, "h") == 1
    execute(ledger, "DELETE FROM head")
    with pytest.raises(errors.Unavailable, match="head has 0 rows"):
        select(follower, gpus=1)


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_nothing_is_claimed_in_a_file_that_was_deleted(file, sqlite_ledger, connect, suffix):
    with Client(connection=sqlite_ledger) as client:
        start(client, "latest")
        claims = client.list_claims()
        Path(f"{file}{suffix}").unlink()
        with pytest.raises(errors.Unavailable, match=f"ledger.db{suffix} was deleted or replaced"):
            select(client)
    if suffix:
        assert connect(sqlite_ledger).list_claims() == claims


def test_nothing_is_claimed_in_a_new_file_that_was_replaced(tmp_path, sqlite_ledger, connect):
    client = connect(sqlite_ledger)
    client.apply({"hosts": [host("h")]})
    with contextlib.closing(sqlite3.connect(tmp_path / "ledger.db")) as source:
        source.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])
    (tmp_path / "copy.db").replace(tmp_path / "ledger.db")
    with pytest.raises(errors.Unavailable, match=r"replaced .* under a new name"):
        select(client)


OTHER_PROGRAMS = {
    "plain": ["CREATE TABLE notes (line TEXT)"],
    "same names": ["CREATE TABLE head (line TEXT)", "CREATE TABLE hosts (line TEXT)"],
    **{
        f"alembic at {version}": [
            "CREATE TABLE notes (line TEXT)",
            "CREATE TABLE alembic_version (version_num VARCHAR(32))",
            *([f"INSERT INTO alembic_version VALUES ('{version}')"] if version else []),
        ]
        for version in (None, "0002", "0099", "ae1027a6acf")
    },
}


@pytest.mark.parametrize("statements", OTHER_PROGRAMS.values(), ids=OTHER_PROGRAMS)
def test_another_programs_file_is_left_as_it_is(tmp_path, sqlite_ledger, refuses, statements):
    file = tmp_path / "ledger.db"
    with contextlib.closing(sqlite3.connect(file)) as theirs:
        theirs.executescript(";".join(statements))
    before = file.read_bytes()
    refuses(sqlite_ledger, "not a ledger's", "name an empty database")
    assert file.read_bytes() == before


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
@pytest.mark.parametrize("program", ["same names", "alembic at None", "alembic at 0002"])
def test_another_programs_database_is_refused(kind, program, request, refuses):
    url = request.getfixturevalue(kind).new_database()
    for statement in OTHER_PROGRAMS[program]:
        execute(url, statement)
    refuses(url, "not a ledger's")


def test_a_later_format_is_used_only_if_it_allows_this_one(ledger, connect, refuses, run, tmp_path):
    running = connect(ledger)
    running.apply({"hosts": [host("h")]})
    execute(ledger, "UPDATE alembic_version SET version_num = '0099'")
    assert select(connect(ledger))["host"] == "h"
    configure(tmp_path, ledger)
    assert "already at format 99, which this release" in run("db", "upgrade")[1]

    execute(ledger, "UPDATE head SET oldest_usable_format = 99")
    with pytest.raises(errors.Unavailable, match="needs a newer release"):
        select(running)
    execute(ledger, "DROP TABLE changes")
    refuses(ledger, "needs a newer release", "upgrade this program")
    assert execute(ledger, "SELECT count(*) FROM claims") == [(1,)]


def test_a_worker_does_not_start_on_a_ledger_that_is_too_new(file, sqlite_ledger, tmp_path):
    execute(sqlite_ledger, "UPDATE head SET oldest_usable_format = 99")
    command = [*SCHEDULER, "worker", configure(tmp_path, sqlite_ledger)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, "Traceback" in done.stderr) == (4, False)
    assert "needs a newer release" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("kind", "statement"),
    [
        ("postgresql", "ALTER DATABASE {name} SET default_transaction_read_only = {flag}"),
        ("mariadb", "SET GLOBAL tx_read_only = {flag}"),
    ],
)
def test_a_connection_to_a_standby_is_not_kept(request, connect, kind, statement):
    server = request.getfixturevalue(kind)
    migrate(url := server.new_database())
    name = url.rpartition("/")[2]
    server.execute(statement.format(name=name, flag="on"))
    try:
        client = connect(url)
        with pytest.raises(errors.Unavailable, match=r"(?i)read.only"):
            client.apply({"hosts": [host("h")]})
    finally:
        server.execute(statement.format(name=name, flag="off"))
    client.apply({"hosts": [host("h")]})


def test_a_file_that_is_away_at_a_reconnection_is_only_an_outage(mariadb, connect, monkeypatch):
    migrate(url := mariadb.new_database())
    client = connect(url)
    others = (
        "SELECT id FROM information_schema.processlist "
        "WHERE db = database() AND id != connection_id()"
    )
    for (number,) in execute(url, others):
        mariadb.execute(f"KILL {number}")
    with monkeypatch.context() as away:
        away.setattr("pymysql.connect", Mock(side_effect=FileNotFoundError("ca.pem")))
        with pytest.raises(errors.Unavailable, match=r"ca\.pem"):
            client.list_hosts()
    assert client.list_hosts() == []


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_in_another_encoding_is_refused(postgresql, encoding):
    postgresql.execute(f"CREATE DATABASE {encoding} ENCODING '{encoding}' TEMPLATE template0")
    with pytest.raises(errors.Unavailable, match=f"its encoding is {encoding}; create it with"):
        migrate(f"{postgresql.url}/{encoding.lower()}")
