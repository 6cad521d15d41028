"""A site's commands for Slurm, whose VMs are files."""

import json

_CREATE = """#!/bin/sh
cd "$(dirname "$0")"
echo "create $SLURM_JOB_ID $SCHEDULER_NODE" >> calls
echo "$SCHEDULER_ALLOCATIONS" > "vms/$SCHEDULER_INSTANCE"
if [ -e "create.$SCHEDULER_NODE" ]; then . "./create.$SCHEDULER_NODE"; fi
"""
_DESTROY = """#!/bin/sh
cd "$(dirname "$0")"
if [ -e "destroy.$SCHEDULER_NODE" ]; then . "./destroy.$SCHEDULER_NODE"; fi
echo "destroy $SLURM_JOB_ID $SCHEDULER_NODE" >> calls
rm -f "vms/$SCHEDULER_INSTANCE"
"""


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


class Vms:
    def __init__(self, folder):
        self.folder = folder
        (folder / "vms").mkdir()
        (folder / "calls").touch()
        self.options = {
            "create_command": write_script(folder / "create", _CREATE),
            "destroy_command": write_script(folder / "destroy", _DESTROY),
            "lock_file": folder / "lock",
        }

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def running(self):
        """The allocations of each, by its node."""
        files = list((self.folder / "vms").iterdir())
        by_node = {file.name.partition(":")[2]: json.loads(file.read_text()) for file in files}
        assert len(by_node) == len(files), "two VMs are the same node"
        return by_node

    def make(self, command, node, do):
        (self.folder / f"{command}.{node}").write_text(do)
