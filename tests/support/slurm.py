"""Scripts that print as squeue and scontrol do, with the hooks run on them."""

import os

from tests.support.cloud import write_config
from tests.support.vms import Vms, write_script

_SQUEUE = """#!/bin/sh
cd "$(dirname "$0")"
job=${4#*=}
case "$*" in
*admin_comment*) echo "$job|$(cat comment)" ;;
*Account*) echo "1$job|sibling"; echo "$job|ml" ;;
*NodeList*) echo "$job|$(cat "nodes-$job")" ;;
*--jobs=*) grep "^$job|" queue && exit
    echo "slurm_load_jobs error: Invalid job id specified" >&2; exit 1 ;;
*--states=all*) cat queue ;;
esac
"""
_SCONTROL = """#!/bin/sh
cd "$(dirname "$0")"
case "$1 $2" in
"show config") cat config ;;
"show hostnames") echo "$3" | tr , '\\n' ;;
"--details show") cat "job-$4" ;;
update*) echo "${3#*=}" > comment ;;
esac
"""


class Cluster:
    def __init__(self, folder, scheduler, ledger, run, monkeypatch):
        self.folder, self.scheduler, self.vms = folder, scheduler, Vms(folder)
        self.ledger, self._run, self._monkeypatch = ledger, run, monkeypatch
        self.jobs, self.options, self.sections = {}, {}, {}
        write_script(folder / "squeue", _SQUEUE), write_script(folder / "scontrol", _SCONTROL)
        (folder / "comment").write_text("(null)\n")
        self.rename("lab")

    def rename(self, name, uid=None, controller="head"):
        user = f"slurm({os.getuid() if uid is None else uid})"
        shown = {"ClusterName": name, "SlurmctldHost[0]": controller, "SlurmctldPort": 6817}
        lines = (f"{key:23} = {value}\n" for key, value in (shown | {"SlurmUser": user}).items())
        (self.folder / "config").write_text("".join(lines))

    def start(self, job, nodes="n1", share="CPU_IDs=0-1,4 Mem=2000 GRES=", restarts=0, name="x"):
        self.jobs[job] = [job, job, restarts, 1700, "10:00", "CONFIGURING", "gpu"]
        (self.folder / f"nodes-{job}").write_text(nodes)
        shown = f"JobId={job} JobName={name}\n   NumNodes=1\n     Nodes={nodes} {share}\n"
        (self.folder / f"job-{job}").write_text(shown)
        return self.hook("prolog", job)

    def hook(self, name, job=""):
        """Its last words, if it fails."""
        lines = ("".join(f"{field}|" for field in job) + "\n" for job in self.jobs.values())
        (self.folder / "queue").write_text("".join(lines))
        options = self.vms.options | {"command_path": f"{self.folder}:{os.defpath}"} | self.options
        file = self.folder / "hooks.conf"
        write_config(file, database={"connection": self.ledger}, slurm=options, **self.sections)
        self._monkeypatch.setenv("SLURM_JOB_ID", str(job))
        status, _, errors = self._run("slurm", name, f"--config-file={file}")
        return errors.splitlines()[-1] if status else None

    @property
    def comment(self):
        return (self.folder / "comment").read_text().strip()

    def holds_nothing(self):
        return not (
            self.scheduler.list_leases() or self.scheduler.list_claims() or self.vms.running()
        )
