"""Users' text stays text: in SQL, the terminal, a shell and a spreadsheet."""

import csv
import io
import json
import subprocess
from pathlib import Path

import pytest

from scheduler import errors
from tests.support.shapes import FORGERY, ask, host, select

NAMES = [
    "a%",
    "a_",
    "ab",
    "AB",
    "ab ",
    "a\\b",
    "a'; --\"",
    ":a ? %(a)s",
    "é",
    "e\u0301",
    "🚀",
    "🚁",
]


def apply(run, **fleet):
    Path("fleet.json").write_text(json.dumps(fleet))
    status, _, complaint = run("apply", "fleet.json")
    return status, complaint


def test_names_that_a_database_could_confuse(connect, ledger):
    names, free_text = [*NAMES, "🚀" * 255], f"\0{FORGERY}'%"
    hosts = [host(name, capabilities={name: free_text}) for name in names]
    writer = connect(ledger, context={"user_name": names[-1], "roles": ["admin"]})
    writer.apply({"hosts": hosts, "disabled": {"other": free_text}})
    for number, name in enumerate(names):
        group = {"name": name, "policy": "affinity"}
        asked = {"force_hosts": [name], "project_id": name, "hints": {"h": free_text}}
        select(writer, name, group=group, **asked)
        writer.create_lease(ask(f"in-{number}", **asked), "now", "1h", id=f"l{number}")
    writer.release("ab")

    reader = connect(ledger)
    for number, name in enumerate(names):
        assert reader.get_host(name)["capabilities"][name] == free_text
        assert reader.why(name)["host"] == name
        claims = reader.list_claims(project_id=name)
        assert [c["host"] for c in claims if not c["lease_id"]] == [name] * (name != "ab")
        tenant = connect(ledger, context={"project_id": name}) if name == "a%" else None
        assert not tenant or {e["lease"]["id"] for e in tenant.list_lease_events()} == {
            f"l{number}"
        }
    assert reader.export()["disabled"] == {"other": free_text}
    with pytest.raises(errors.InvalidRequest, match="printable"):
        reader.why("a\0")


@pytest.mark.parametrize(
    "command",
    [
        "host show h",
        "host show h -f value",
        "host show h -f shell",
        "host list -f csv",
        "policy diff",
    ],
)
def test_control_characters_are_shown_and_not_sent_to_the_terminal(run, as_json, command):
    report = host("h", capabilities={"note": FORGERY}, fault=FORGERY)
    apply(run, hosts=[report], disabled={"h": FORGERY})
    output = run(*command.split(), "--max-width=1000")[1]
    assert "FORGED" in output and "\nFORGED" not in output and "| FORGED" not in output
    assert output.replace("\n", "").isprintable()
    assert as_json("host", "show", "h")["disabled"] == FORGERY


def test_nor_are_those_in_errors(run):
    apply(run, hosts=[host("h")])
    query = "resources=VCPU:1&required=T%1B[2J"
    for command in ("select", f"--query={query}"), ("status", "\x1b[2J"):
        complaint = run(*command)[2]
        assert r"\x1b[2J" in complaint and complaint.rstrip("\n").isprintable()


def test_a_shell_runs_nothing_of_what_it_evaluates(run):
    reason = '$(echo run) `echo run` $HOME \\" "'
    apply(run, hosts=[host("h", capabilities={"note": reason})], disabled={"h": reason})
    script = (
        run("host", "show", "h", "-f", "shell")[1] + 'printf "%s\\n" "$disabled" "$capabilities"'
    )
    shown = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True)
    assert shown.stdout.splitlines() == [reason, json.dumps({"note": reason})]


def test_a_spreadsheet_takes_no_cell_for_a_formula(run):
    names = ["+1", "-1", "=1+1", "@a"]
    apply(run, aggregates={name: {"priority": -1} for name in names})
    rows = list(csv.DictReader(io.StringIO(run("aggregate", "list", "-f", "csv")[1])))
    assert [(row["name"], row["priority"]) for row in rows[:4]] == [(f"'{n}", "-1") for n in names]


def test_a_stacks_name_is_no_markup_in_a_progress_bar_or_a_plot(run):
    name = "_[/x]$^"
    fleet = {"hosts": [host("h", gpus=1)], "stacks": {name: {}}}
    Path("fleet.json").write_text(json.dumps(fleet))
    Path("trace").write_text(json.dumps(ask(gpus=1)))
    _, _, bars = run("replay", "trace", "--fleet=fleet.json", f"--stack={name}", "--plot=a.svg")
    assert name in bars and "_[/x]" in Path("a.svg").read_text()
