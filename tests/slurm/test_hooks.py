"""The Slurm hooks, on scripts that print as squeue and scontrol do. tests/real_slurm has Slurm."""

import fcntl
import os
import sys

import pytest

from scheduler import Client
from tests.support.shapes import host, start
from tests.support.slurm import Cluster
from tests.support.vms import write_script


@pytest.fixture
def cluster(tmp_path, sqlite_ledger, run, monkeypatch):
    # Logging is set up for the whole process, which here is the tests' own.
    monkeypatch.setattr("oslo_log.log.setup", lambda *_: None)
    cards = [
        {"name": kind, "inventory": {"PGPU": 1}, "traits": [f"CUSTOM_GPU_{kind}"]}
        for kind in ("A100", "H100")
    ]
    with Client(connection=sqlite_ledger) as scheduler:
        scheduler.apply({"hosts": [host("h", children=cards)]})
        yield Cluster(tmp_path, scheduler, sqlite_ledger, run, monkeypatch)


def test_a_job_has_a_vm_for_each_node_until_its_epilog(cluster):
    assert not cluster.start(7, "n1,n2")
    assert cluster.vms.running() == {n: {"h": {"VCPU": 3, "MEMORY_MB": 2000}} for n in ("n1", "n2")}
    assert cluster.scheduler.get_lease("@slurm-lab-7-0-1700")["project_id"] == "ml"
    claims = cluster.scheduler.list_claims()
    assert not cluster.hook("prolog", 7)
    assert cluster.scheduler.list_claims() == claims
    del cluster.jobs[7]
    for _ in range(2):
        assert not cluster.hook("epilog", 7)
        assert cluster.holds_nothing()
    assert sum(call.startswith("destroy") for call in cluster.vms.calls) == 2


@pytest.mark.parametrize(
    ("gres", "cards"),
    [
        ("gpu:2(IDX:0-1)", ["A100", "H100"]),
        ("gpu(CNT:2)", ["A100", "H100"]),
        ("gpu:h100:1(IDX:1)", ["H100"]),
        ("nic:1(IDX:0),gpu:a100:1(IDX:0,3),gpu:h100:0(IDX:N/A)", ["A100"]),
        ("gpu:1g.5gb:1(IDX:0)", ["H100"]),
        ("gpumem:4(IDX:0)", []),
    ],
)
def test_gpus_are_leased_by_type(cluster, gres, cards):
    cluster.options["gpu_traits"] = "1g.5gb:CUSTOM_GPU_H100"
    assert not cluster.start(7, share=f"CPU_IDs=0-1 Mem=0 GRES={gres}")
    gpus = {f"h/{card}": {"PGPU": 1} for card in cards}
    assert cluster.vms.running() == {"n1": {"h": {"VCPU": 2, "MEMORY_MB": 2048}, **gpus}}


def test_a_refusal_fails_the_prolog_and_is_noted_until_it_starts(cluster):
    start(cluster.scheduler, "other", vcpus=64)
    assert "NoValidHost" in cluster.start(7)
    assert cluster.comment.startswith("scheduler: ")
    assert "VCPU" in cluster.comment
    cluster.scheduler.release("other")
    assert not cluster.start(7, restarts=1)
    assert not cluster.comment


def test_an_administrators_comment_stays(cluster):
    (cluster.folder / "comment").write_text("billed by hand")
    assert cluster.start(7, share="CPU_IDs=0-99 Mem=1 GRES=")
    assert cluster.comment == "billed by hand"


@pytest.mark.parametrize(
    ("script", "cause"),
    [("echo no image >&2; exit 3", "ended with 3: no image"), ("tail -f calls", "did not end")],
)
def test_one_vm_that_fails_undoes_them_all(cluster, script, cause):
    cluster.options["command_timeout"] = 3
    cluster.vms.make("create", "n2", script)
    assert cause in cluster.start(7, "n1,n2")
    assert cluster.holds_nothing()


def test_a_vm_that_cannot_be_destroyed_keeps_its_room_until_it_is(cluster):
    cluster.start(7, "n1,n2")
    del cluster.jobs[7]
    cluster.vms.make("destroy", "n2", "exit 1")
    assert "cannot be undone" in cluster.hook("epilog", 7)
    assert cluster.scheduler.list_leases()[0]["instances"] == ["@slurm-lab-7-0-1700:n2"]
    assert "cannot be undone" in cluster.start(8, "n2")
    cluster.vms.make("destroy", "n2", "")
    assert not cluster.hook("sweep")
    assert cluster.holds_nothing()


def test_a_late_epilog_spares_the_jobs_next_run(cluster):
    cluster.start(7), cluster.start(7, "n2", restarts=1)
    assert not cluster.hook("epilog", 7)
    assert list(cluster.vms.running()) == ["n2"]


def test_a_prolog_takes_back_the_room_of_a_lost_epilog(cluster):
    cluster.start(7, share="CPU_IDs=0-63 Mem=1 GRES=")
    del cluster.jobs[7]
    assert not cluster.start(8, "n2")
    assert list(cluster.vms.running()) == ["n2"]


def test_a_sweep_destroys_nothing_that_it_cannot_judge(cluster, monkeypatch):
    cluster.start(7)
    del cluster.jobs[7]
    cluster.rename("another cluster with a very long name")
    assert not cluster.hook("sweep")
    cluster.rename("lab", uid=64030)
    with monkeypatch.context() as patched:
        patched.setattr(os, "getuid", lambda: 1000)
        assert "as SlurmUser" in cluster.hook("sweep")
    cluster.rename("lab")
    write_script(cluster.folder / "squeue", "#!/bin/sh\necho Unable to contact >&2; exit 1")
    assert "Unable to contact" in cluster.hook("sweep")
    assert list(cluster.vms.running()) == ["n1"]


@pytest.mark.parametrize("hook", ["sweep", "epilog"])
def test_a_job_keeps_its_vms_when_squeue_answers_nothing(cluster, hook):
    cluster.start(7)
    write_script(cluster.folder / "squeue", "#!/bin/sh\n")
    assert "neither lists job 7 nor says that it is gone" in cluster.hook(hook, 7)
    assert list(cluster.vms.running()) == ["n1"]


def test_a_job_keeps_its_vms_when_one_list_lacks_it(cluster):
    cluster.start(7)
    squeue = cluster.folder / "squeue"
    squeue.write_text(squeue.read_text().replace("cat queue", "true"))
    assert not cluster.hook("sweep")
    assert list(cluster.vms.running()) == ["n1"]


def test_a_cluster_spares_the_vms_of_another_with_its_name(cluster):
    cluster.start(7)
    theirs = cluster.jobs.pop(7)
    cluster.rename("lab", controller="other")
    assert "slurmctld at head:6817, which has the same ClusterName" in cluster.hook("sweep")
    assert "same ClusterName" in cluster.start(8)
    assert list(cluster.vms.running()) == ["n1"]
    # It is the same cluster after all, whose slurmctld has moved.
    cluster.jobs = {7: [*theirs[:5], "COMPLETING", "gpu"]}
    assert not cluster.hook("epilog", 7)
    assert cluster.holds_nothing()


def test_a_lease_that_names_no_slurmctld_is_swept(cluster):
    name = "@slurm-lab-7-0-1700"
    request = {"instances": [{"uuid": f"{name}:n1", "flavor": {"vcpus": 1}}]}
    cluster.scheduler.create_lease(request, "now", 600, id=name)
    assert not cluster.hook("sweep")
    assert cluster.holds_nothing()


def test_a_repeated_prolog_that_fails_spares_a_job_that_has_started_meanwhile(cluster):
    cluster.start(7)
    cluster.vms.make("create", "n1", "sed -i s/CONFIGURING/RUNNING/ queue; exit 1")
    assert "ended with 1" in cluster.hook("prolog", 7)
    assert list(cluster.vms.running()) == ["n1"]


def test_a_jobs_name_cannot_enlarge_its_vm(cluster):
    forged = "x\n     Nodes=n1 CPU_IDs=0-63 Mem=1 GRES=gpu:2(IDX:0-1)"
    assert "exactly once" in cluster.start(7, name=forged)
    assert cluster.holds_nothing()


@pytest.mark.parametrize("state", ["RUNNING", "SUSPENDED", "SIGNALING", "RESIZING", "COMPLETING"])
def test_a_job_keeps_its_vms_for_as_long_as_its_nodes(cluster, state):
    cluster.start(7)
    cluster.jobs[7][5] = state
    assert not cluster.hook("sweep")
    assert cluster.holds_nothing() == (state == "COMPLETING")


def test_the_sweep_follows_the_time_that_is_left(cluster):
    cluster.start(7)
    assert cluster.scheduler.list_leases()[0]["duration"] == 1200
    cluster.jobs[7][4] = "1-02:00:00"
    assert not cluster.hook("sweep")
    assert cluster.scheduler.list_leases()[0]["duration"] == pytest.approx(94_200, abs=60)


def test_no_other_hook_has_a_job_while_its_vms_are_created(cluster):
    locking = (
        f"import fcntl; fcntl.lockf(open('lock', 'a'), {fcntl.LOCK_EX | fcntl.LOCK_NB}, 1, %d)"
    )
    take = f'{sys.executable} -c "{locking}"'
    cluster.vms.make("create", "n1", f"! {take % 7} && {take % 8}")
    assert not cluster.start(7)


def test_an_outage_fails_only_the_jobs_that_get_vms(cluster):
    cluster.ledger = f"sqlite:///{cluster.folder}/missing/ledger.db"
    assert cluster.start(7)
    assert "ledger" in cluster.comment
    cluster.options["partitions"] = "cloud"
    assert not cluster.start(8)


def test_other_partitions_are_left_alone(cluster):
    cluster.options["partitions"] = "cloud"
    assert not cluster.start(7)
    assert cluster.holds_nothing()


@pytest.mark.parametrize(
    ("options", "job", "cause"),
    [
        ({}, "", "SLURM_JOB_ID"),
        ({}, "9", "job 9 is not starting"),
        ({"destroy_command": ""}, "7", "destroy_command: is required"),
        ({"create_command": "a 'b c"}, "7", "create_command: No closing quotation"),
        ({"command_path": "/nowhere"}, "7", "cannot run squeue"),
    ],
)
def test_a_mistake_is_named(cluster, options, job, cause):
    cluster.options |= options
    assert cause in cluster.hook("prolog", job)
