"""The peers start only where they are confined, and a wrong placement is noticed."""

import shutil
import socket

import psutil
import pytest

from tests.support.waiting import wait_until
from tools.benchmarks import __main__ as command
from tools.benchmarks.bench import CheckFailed, Skipped
from tools.benchmarks.remote import Remote
from tools.benchmarks.schedulers import programs, work
from tools.benchmarks.schedulers.work import Host, Request

PEERS = ("kube-scheduler", "kube-apiserver", "etcd", "nomad")


def install(folder, script, *names):
    for name in names:
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)


@pytest.fixture
def bench(tmp_path, capsys):
    def run(*arguments):
        status = command.main(["schedulers", "--scale=0.001", f"--folder={tmp_path}", *arguments])
        return status, capsys.readouterr().out

    return run


def test_our_side_runs_alone(bench, tmp_path):
    status, output = bench("--ours-only", f"--programs={tmp_path}")
    if "schedulers is skipped" in output:
        pytest.skip(output.splitlines()[-1])
    assert status == 0, output
    assert "| Placements by `select_many`" in output


def test_it_says_what_to_install(bench, tmp_path):
    install(tmp_path, "", "etcd", "kube-scheduler")
    status, output = bench(f"--programs={tmp_path}")
    assert status == 1
    assert "lacks kube-apiserver, nomad: install conda-forge's kubernetes-server, etcd" in output


def test_no_peer_starts_without_a_namespace(bench, tmp_path, monkeypatch):
    install(tmp_path, f": > {tmp_path}/started", *PEERS, "setpriv")
    install(tmp_path, "echo not permitted >&2; exit 1", "unshare")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "takes root or user namespaces (not permitted)" in bench()[1]
    assert not (tmp_path / "started").exists()


def test_no_peer_starts_beside_another_interface(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(CheckFailed, match="eth0"):
        programs.Programs({}, tmp_path)


def test_a_program_sees_only_loopback_and_ends_with_its_helper(tmp_path):
    try:
        prefix = programs.unshare()
    except Skipped as lack:
        pytest.skip(str(lack))
    cat, sleep = shutil.which("cat"), shutil.which("sleep")
    install(tmp_path, f"{cat} /proc/net/dev > devices; echo $$ > pid; exec {sleep} 60", *PEERS)
    paths, pid = programs.find(tmp_path), tmp_path / "pid"
    with Remote("schedulers.nomad:Nomad", 1, paths, str(tmp_path), prefix=prefix):
        wait_until(lambda: pid.exists() and pid.read_text(), seconds=60)
        program = psutil.Process(int(pid.read_text()))
    devices = (tmp_path / "devices").read_text().splitlines()[2:]
    assert [line.partition(":")[0].strip() for line in devices] == ["lo"]

    def has_ended():
        try:
            return program.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


@pytest.mark.parametrize(
    ("request_", "copies", "placements", "complaint"),
    [
        (Request("r", 512, 0, "a"), 2, 1, "placed once"),
        (Request("r", 512, 0, "a"), 1, 2, "placed once"),
        (Request("r", 512, 0, "b"), 1, 1, "wrong label"),
        (Request("r", 512, 0, "a"), 33, 33, "CPUs"),
        (Request("r", 200_000, 0, "a"), 2, 2, "memory"),
        (Request("r", 512, 1, "a"), 2, 2, "GPUs"),
    ],
)
def test_a_wrong_placement_is_noticed(request_, copies, placements, complaint):
    hosts = [Host("h", 1, {"pool": "a"})]
    work.audit(hosts, [request_._replace(pool="a")], [("r", "h")])
    with pytest.raises(CheckFailed, match=complaint):
        work.audit(hosts, [request_] * copies, [("r", "h")] * placements)
