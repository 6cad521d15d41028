"""The gateways for OpenNebula and Slurm, calling a worker over the broker."""

import time

from tests.support.cloud import write_config
from tests.support.oned import A100, SESSION, Oned
from tests.support.shapes import host
from tests.support.slurm import Cluster
from tests.support.waiting import wait_until


def test_opennebula(cloud):
    cloud.worker()
    (cloud.folder / "one_auth").write_text(SESSION)
    with Oned(time.time) as oned:
        oned.add_host("h", devices=[A100, A100])
        leased = oned.submit(pci=[A100], LEASE={"DURATION": "1h"})
        plain, refused = oned.submit(pci=[A100]), oned.submit(pci=[A100])
        options = {"endpoint": oned.url, "auth_file": "one_auth", "poll_interval": 0.05}
        bus = {"transport_url": cloud.url}
        cloud.config = write_config(cloud.folder / "one.conf", DEFAULT=bus, opennebula=options)
        daemon = cloud.spawn("opennebula").wait_for("with the broker at")
        wait_until(lambda: "PGPU" in refused.message)
        assert (leased.where, plain.where) == ("h", "h")
        leased.state = "DONE"
        wait_until(lambda: refused.where)
        daemon.terminate()
        assert daemon.wait() == 0
    assert not cloud.client.list_leases()


def test_slurm(cloud, run, monkeypatch):
    monkeypatch.setattr("oslo_log.log.setup", lambda *_: None)
    cloud.seed({"hosts": [host("h")]})
    cloud.worker()
    no_ledger = f"sqlite:///{cloud.folder}/missing/ledger.db"
    cluster = Cluster(cloud.folder, cloud.client, no_ledger, run, monkeypatch)
    cluster.sections["DEFAULT"] = {"transport_url": cloud.url}
    assert not cluster.start(7, "n1,n2")
    assert cluster.vms.running().keys() == {"n1", "n2"}
    del cluster.jobs[7]
    assert not cluster.hook("epilog", 7)
    assert cluster.holds_nothing()
