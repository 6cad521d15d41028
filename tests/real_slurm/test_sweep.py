"""What a real slurmctld says of a job that it does not know, and of itself."""

import socket
import subprocess

import pytest


def test_a_forgotten_job_is_swept_unless_it_is_another_clusters(cluster):
    cluster.wait_for_start(cluster.submit())
    (lease,) = cluster.scheduler.list_leases()
    address = lease["request"]["instances"][0]["properties"]["slurmctld"]
    host, _, port = address.partition(":")
    assert (host, port.isdigit()) == (socket.gethostname().partition(".")[0], True)
    for job, where in ((98, address), (99, "other:6817")):
        name = f"@slurm-lab-{job}-0-1700"
        member = {"uuid": f"{name}:n2", "flavor": {"vcpus": 1}, "properties": {"slurmctld": where}}
        cluster.scheduler.create_lease({"instances": [member]}, "now", 600, id=name)
    with pytest.raises(subprocess.CalledProcessError):
        cluster.hook("sweep")
    assert [one["id"] for one in cluster.scheduler.list_leases()] == [lease["id"], name]
    cluster.scheduler.end_lease(name)
