"""`scheduler replay`."""

import json
import random
import sys

import pytest

from tests.support.shapes import ROOT, ask, host
from tests.support.trees import gpu_host

BASELINES = f"--fleet={ROOT / 'etc/baselines.yaml'}"
NODES = "sn,cpu_milli,memory_mib,gpu,model\n" + "".join(
    f"n{n},32000,65536,4,T4\n" for n in range(6)
)
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"


@pytest.fixture
def files(tmp_path):
    def write(pods, encoding="utf-8"):
        (tmp_path / "pods.csv").write_bytes(pods.encode(encoding))
        (tmp_path / "nodes.csv").write_text(NODES)
        return "replay", "pods.csv", "--nodes=nodes.csv"

    return write


def test_the_share_allocated_is_what_fits(files, as_json):
    """One pod of 0.6 fits on each of 24 cards, and 130% of them is 52 such pods."""
    assert as_json(*files(HEADER + "p,1000,1024,1,600,\n")) == [
        {
            "stack": "gpu-packing",
            "allocated_percent": 60,
            "by_seed": [60],
            "requests": 52,
            "refused": 28,
        }
    ]


def test_stacks_are_compared_on_the_same_seeds_and_plotted(files, as_json, tmp_path):
    chance = random.Random(0)
    sizes = ["4000,1024,1,300", "4000,1024,1,700", "8000,1024,1,1000", "6000,1024,0,0"]
    command = files(HEADER + "".join(f"p,{chance.choice(sizes)},\n" for _ in range(30)))
    options = BASELINES, "--stack=gpu-packing", "--stack=random", "--seeds=3"
    packing, anywhere = as_json(*command, *options, "--plot=runs.svg")
    assert packing["requests"] == anywhere["requests"]
    assert packing["allocated_percent"] > anywhere["allocated_percent"]
    assert len(set(anywhere["by_seed"])) > 1
    assert all(name in (tmp_path / "runs.svg").read_text() for name in ("gpu-packing", "random"))
    assert as_json(*command, *options) == [packing, anywhere]


def test_a_pod_gets_only_the_models_that_it_names(files, as_json):
    for models, percent in (("V100|T4", 100), ("V100", 0)):
        (row,) = as_json(*files(f"{HEADER}p,1000,1024,2,1000,{models}\n"))
        assert row["allocated_percent"] == percent


def test_an_operators_own_requests_and_fleet_with_a_progress_bar(run, tmp_path):
    fleet = {"hosts": [gpu_host("h")], "flavors": {"three": ask(gpus=3)["flavor"]}}
    (tmp_path / "fleet.json").write_text(json.dumps(fleet))
    (tmp_path / "trace.jsonl").write_text('{"flavor": "three", "instances": [{"uuid": "u"}]}\n\n')
    status, output, bar = run(
        "replay", "trace.jsonl", "--fleet=fleet.json", BASELINES, "--stack=random", "-f", "json"
    )
    assert (status, json.loads(output)[0]["allocated_percent"]) == (0, 75)
    assert "100%" in bar
    (tmp_path / "trace.jsonl").write_text('{"flavor": "three"}\n{"flavor": "four"}\n')
    complaint = run("replay", "trace.jsonl", "--fleet=fleet.json")[2]
    assert "trace.jsonl: line 2: request.flavor: no flavor is named 'four'" in complaint


def test_a_request_may_ask_for_its_gpus_by_alias(as_json, tmp_path):
    fleet = {"hosts": [host("h", gpus=4)], "pci_aliases": {"gpu": {"resource_class": "PGPU"}}}
    (tmp_path / "fleet.json").write_text(json.dumps(fleet))
    (tmp_path / "trace.jsonl").write_text(json.dumps(ask(specs={"pci_passthrough:alias": "gpu:3"})))
    (figures,) = as_json("replay", "trace.jsonl", "--fleet=fleet.json")
    assert figures["allocated_percent"] == 75


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (NODES + "Total,1,1,24,\n", "line 8: sn: is a row of totals"),
        (NODES.replace("T4", ""), "no node has a model"),
    ],
)
def test_nodes_that_would_give_a_wrong_figure_are_refused(files, run, tmp_path, nodes, cause):
    command = files(HEADER + "p,1,1,1,1000,T4\n")
    (tmp_path / "nodes.csv").write_text(nodes)
    assert cause in run(*command)[2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_csv_as_a_spreadsheet_saves_it(files, as_json, encoding):
    text = (HEADER + '"p", 1000,1024,1,600,\n,,,,,\n').replace(",", ";").replace("\n", "\r\n")
    assert as_json(*files(text, encoding))[0]["allocated_percent"] == 60


@pytest.mark.parametrize(
    ("pods", "option", "cause"),
    [
        ("name,cpu\n", "--seeds=1", "line 1: has no column 'cpu_milli'"),
        (HEADER + "p,1,1,1,half,\n", "--seeds=1", "pods.csv: line 2: gpu_milli: must be"),
        (HEADER + "p,1,1\n", "--seeds=1", "line 2: has 3 values, for 6 columns"),
        (HEADER + "p,1,1,0,0,\n", "--seeds=1", "the trace asks for no PGPU"),
        (HEADER + "p,1,1,1,1000,\n", "--stack=gpu-pack", "did you mean 'gpu-packing'"),
        (HEADER + "p,1,1,1,1000,\n", "--plot=runs.txt", "must end in .png"),
        (HEADER + "p,1,1,1,1000,\n", "--plot=no/runs.png", "there is no folder no"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(files, run, pods, option, cause):
    status, _, complaint = run(*files(pods), option)
    assert (status, complaint.count("\n")) == (2, 1) and cause in complaint


def test_a_plot_without_its_extra_says_what_to_install(files, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "the extra [plot]" in run(*files(HEADER), "--plot=runs.png")[2]
