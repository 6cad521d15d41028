"""The docs' examples run, and their links lead somewhere."""

import re
import shlex
import sys
import types

import pytest

from scheduler import Simulation, options
from scheduler.cli.app import main
from scheduler.model.documents import load_document
from tests.support.documents import example
from tests.support.shapes import ROOT, ask, free, host, hosts_of

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def yaml_example(page, heading):
    return load_document(example(page, heading, "yaml").encode())


def test_the_readmes_commands(monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = example("README.md", "aggregate-scheduler", "console").splitlines()
    assert [main(shlex.split(line)[2:]) for line in lines] == [0] * 6


@pytest.mark.parametrize("heading", ["Client", "Simulation", "The conductor loop", "Publisher"])
def test_a_python_example_and_its_own_assertion(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = example("docs/python.md", heading)
    assert "assert " in code
    exec(code, {})


def test_the_report_the_request_and_the_fleet_file():
    simulation = Simulation()
    simulation.update_capabilities(yaml_example("docs/hosts.md", "Reports"))
    answer = simulation.select_destinations(yaml_example("docs/calls.md", "Requests"))
    assert answer["selections"][1]["allocations"]["gpu-01/numa0/gpu0"] == {"PGPU": 1}
    simulation.apply(yaml_example("docs/fleet.md", "The fleet file"))
    assert free(simulation, "lab-7") == 1


def test_the_plugins(monkeypatch):
    module = types.ModuleType("site_plugins")
    exec(example("docs/plugins.md", "A filter and a weigher"), vars(module))
    monkeypatch.setitem(sys.modules, "site_plugins", module)
    hosts = [host("a-hot", capabilities={"celsius": 65}), host("cool")]
    fleet = yaml_example("docs/plugins.md", "Installing it") | {"hosts": hosts}
    request = ask(instances=[{"properties": {"role": "db"}}, {}, {"properties": {"role": "db"}}])
    answer = Simulation(fleet, plugin_modules=["site_plugins"]).select_destinations(request)
    assert hosts_of(answer) == ["cool", "a-hot", "cool"]


def test_every_option_is_in_the_sample_configuration_and_the_docs():
    sample = " ".join((ROOT / "etc/scheduler.conf.sample").read_text().replace("#", "").split())
    docs = "".join(page.read_text() for page in PAGES)
    for _, section in options.list_opts():
        for option in section:
            assert option.help in sample, "run: tox -e genconfig"
            assert f"{option.name}`" in docs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / file if file else page).read_text()
        headings = re.findall("^#+ (.*)", target, re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub("[^a-z ]", "", h.lower()).replace(" ", "-") for h in headings),
        ]
