"""One way to show an answer, whichever command gives it."""

import csv
import inspect
import re
import subprocess

import pytest
import yaml

from scheduler import Client
from scheduler._cli.base import Argument
from scheduler._cli.commands import COMMANDS, TOPICS
from scheduler._cli.output import Lister
from tests.support.cloud import SCHEDULER
from tests.support.shapes import ROOT, ask, host, start


@pytest.fixture
def client(connect, sqlite_ledger, monkeypatch):
    monkeypatch.setenv("OS_DATABASE__CONNECTION", sqlite_ledger)
    client = connect(sqlite_ledger)
    client.apply(yaml.safe_load((ROOT / "etc/fleet.yaml").read_text()))
    start(client, "u1"), start(client, "u2")
    client.create_lease(ask(), "now", "90m", id="l1"), client.create_lease(ask(), "+1h", 9, id="l2")
    client.create_lease(ask(), "now", "1h", id="l3")
    return client


@pytest.mark.parametrize(
    ("command", "call"),
    [
        ("aggregate list", Client.list_aggregates),
        ("claim list", Client.list_claims),
        ("decision list", Client.list_decisions),
        ("host list", Client.list_hosts),
        ("lease events", Client.list_lease_events),
        ("lease list", Client.list_leases),
        ("lease show l1", lambda client: client.get_lease("l1")),
        ("topology", Client.list_topology),
        ("why u1", lambda client: client.why("u1")),
    ],
)
def test_json_and_yaml_are_the_calls_answer(client, run, as_json, command, call):
    assert as_json(*command.split()) == call(client)
    assert yaml.safe_load(run(*command.split(), "-f", "yaml")[1]) == call(client)


@pytest.mark.parametrize(
    "name", [name for name, one in COMMANDS.items() if issubclass(one, Lister) and one.paged_by]
)
def test_a_list_that_is_cut_says_how_to_go_on(client, run, as_json, name):
    status, _, remark = run(*name.split(), "--limit=1")
    assert (status, remark.split()[-2]) == (0, "--after")
    first, rest = (
        as_json(*name.split(), o) for o in ("--limit=1", f"--after={remark.split()[-1]}")
    )
    assert rest and first + rest == as_json(*name.split(), "--limit=100")


def test_a_table_has_a_line_for_each_row_and_no_empty_column(client, run):
    _, header, _, *rows, _ = run("claim", "list", "--instance=u1")[1].splitlines()
    assert header.split()[1::2] == ["instance_uuid", "host", "state", "amounts"]
    assert len(rows) == 1
    assert "claim_id" in run("claim", "list", "--long")[1]
    assert " 1h30m " in run("lease", "show", "l1")[1]
    assert run("claim", "list", "--faulty") == (0, "", "There are none.\n")
    assert " nothing " in run("host", "enable", "cpu-01")[1]
    assert run("release", "u9")[2] == "warning: instance 'u9' had no such claim\n"


@pytest.mark.parametrize("form", ["table", "value"])
@pytest.mark.parametrize(("column", "first"), [("report_age", "node"), ("FREE", "gpu-02")])
def test_rows_are_sorted_by_values_and_not_by_their_text(client, run, form, column, first):
    client.update_capabilities(host("node"))
    client.apply({"hosts": [{"name": "gpu-02", "inventory": {"DISK_GB": 900}}]})
    shown = run("host", "list", f"--sort-column={column}", "-f", form)[1]
    assert re.search(r"(?m)^(?:\| )?(node|.pu-\d+)", shown)[1] == first


def test_a_column_that_is_not_there_is_a_mistake(client, run):
    assert run("flavor", "create", "x", "-c", "nope")[0] == 2
    assert len(client.list_flavors()) == 2
    status, _, complaint = run("release", "u1", "-c", "released", "-c", "nope")
    assert status == 2 and "The call was made" in complaint


def test_csv_has_null_as_nothing_and_the_nested_as_json(client, run):
    first, *_ = csv.DictReader(run("host", "list", "-f", "csv")[1].splitlines())
    assert (first["disabled"], first["aggregates"]) == ("", '["default"]')


def test_a_reader_that_leaves_early_is_no_failure_to_report(client):
    listing = subprocess.Popen(
        [*SCHEDULER, "host", "list"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    listing.stdout.close()
    assert listing.communicate()[1] == b""


def test_an_image_is_given_by_options(client, as_json):
    options = "--vcpus=1", "--image=img-7", "--image-property=os=linux", "--instance=u3"
    as_json("select", *options)
    assert client.why("u3")["request"]["image"] == {"id": "img-7", "properties": {"os": "linux"}}


@pytest.mark.parametrize("name", [name for name, one in COMMANDS.items() if hasattr(one, "call")])
def test_a_declared_command_passes_just_what_its_call_takes(name):
    """mypy cannot see this. Arguments in a group would be accepted, and never passed."""
    command = COMMANDS[name](None, None)
    assert all(isinstance(one, Argument) for one in command.arguments)
    inspect.signature(getattr(Client, command.call)).bind(None, **dict.fromkeys(command.passed()))


def test_the_help_has_every_command():
    listed = [word for words in TOPICS.values() for word in words]
    assert sorted(listed) == sorted({name.split()[0] for name in COMMANDS})
