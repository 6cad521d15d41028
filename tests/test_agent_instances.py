"""The instances that are defined on a node, from libvirt or a directory."""

import json
import os

import pytest

from scheduler import errors
from tests.support.shapes import ask, refusal, select, start

GPU = "n/numa0/gpu-0000:2a:00.0"
# As the real one, it carries on past a domain that has gone, and exits as its last command did.
VIRSH = """#!/bin/sh
[ "$1 $2 $3 $4" = "--readonly --quiet --connect test:///node" ] || exit 2
cd "${0%/*}/domains" 2>/dev/null || { echo "error: failed to connect" >&2; exit 1; }
list() { [ "$*" = "--all --uuid" ] && ls && rm -f ./*-leaving; }
dumpxml() { cat "$1"; }
eval "$5"
"""


@pytest.fixture
def define(node, monkeypatch):
    folder = node.write("libvirt", virsh=VIRSH)
    (folder / "virsh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    node.write("libvirt/domains")
    node.options["libvirt_uri"] = "test:///node"
    node.two_sockets()

    def define(uuid, vcpus, memory_mb=1024, buses=(), more=""):
        devices = "".join(
            "<hostdev mode='subsystem' type='pci' managed='yes'><source>"
            f"<address domain='0x0000' bus='0x{bus}' slot='0x00' function='0x0'/></source>"
            "<address type='pci' domain='0x0000' bus='0x17' slot='0x00' function='0x0'/></hostdev>"
            for bus in buses
        )
        xml = (
            f"<domain type='kvm'><uuid>{uuid}</uuid><memory unit='KiB'>{memory_mb * 1024}</memory>"
            f"<vcpu placement='static'>{vcpus}</vcpu>{more}<devices>{devices}</devices></domain>"
        )
        node.write("libvirt/domains", **{uuid: xml})

    return define


def test_a_strangers_domain_takes_its_cpus_memory_and_cards(node, define):
    node.plug("GPU-a", "17", numa_node=0)
    node.plug("GPU-b", "2a", numa_node=0)
    define("loose", 4, 8192, buses=["2a"])
    define("pinned", 2, 4096, more="<numatune><memory mode='strict' nodeset='1'/></numatune>")
    define("m-leaving", 8)
    host = node.start()
    assert (host["free"]["VCPU"], host["free"]["MEMORY_MB"]) == (10, 131072 - 12288)
    assert node.amounts("VCPU") == {"n/numa0": 5, "n/numa1": 5}
    assert node.amounts("PGPU") == {"n/numa0/gpu-0000:17:00.0": 1, GPU: 0}


def test_only_a_gpu_counts_against_the_configured_gpus(node, define):
    node.pci("0000:3b:00.0", "vfio-pci", vendor="0x1002")
    node.pci("0000:4c:00.0", "vfio-pci", vendor="0x8086", kind="0x020000")
    define("vm", 1, buses=["3b", "4c"])
    assert node.start(instance_type_extra_specs="gpus:3")["free"]["PGPU"] == 2


def test_our_own_domain_is_confirmed_and_charged_once_where_it_was_claimed(node, define):
    node.plug("GPU-b", "2a", numa_node=0)
    node.start()
    assert set(select(node.cloud, "ours", gpus=1, vcpus=6, ram=8192)["allocations"]) == {
        "n/numa0",
        GPU,
    }
    define("ours", 6, 8192, buses=["2a"])
    node.numa(1, "4-7,12-15", 65536, used_mb=4096)
    assert node.amounts("VCPU") == {"n/numa0": 2, "n/numa1": 8}
    assert node.amounts("MEMORY_MB") == {"n/numa0": 57344, "n/numa1": 65536}
    assert node.amounts("PGPU", "foreign") == {GPU: 0}
    assert node.cloud.list_claims()[0]["state"] == "active"
    define("ours", 8, 8192)
    assert node.look()["free"]["VCPU"] == 8


def test_the_scheduler_is_asked_only_about_news_and_need_not_answer(node, define, monkeypatch):
    asked = []

    def list_claims(host):
        asked.append(host)
        raise errors.Unavailable("no worker")

    monkeypatch.setattr(node.cloud, "list_claims", list_claims)
    node.start()
    define("vm", 4)
    assert [node.look()["free"]["VCPU"] for _ in range(3)] == [12] * 3
    assert asked == ["n"]


def test_when_the_listing_fails_nothing_is_freed_confirmed_or_orphaned(node, define):
    define("stranger", 12)
    node.start()
    start(node.cloud, "ours", vcpus=2)
    domains = node.folder / "libvirt/domains"
    domains.rename(node.folder / "away")
    node.look()
    node.cloud.advance(400)
    for host in node.look(), node.start():
        assert "libvirt failed: exit status 1: error: failed to connect" in host["faults"]["n"]
        refusal(node.cloud, ask())
    assert node.cloud.list_claims(orphans=True) == []
    (node.folder / "away").rename(domains)
    define("ours", 2)
    assert node.look()["free"]["VCPU"] == 2


def test_a_directory_has_an_entry_for_each_instance(node):
    node.two_sockets()
    folder = node.write("instances", **{".draft": "{", "_base.json": "{"})
    node.start(instances_dir=str(folder))
    select(node.cloud, "bare", vcpus=1)
    node.write("instances/bare", disk="not read")
    node.write("instances", **{"a.json": json.dumps({"n/numa1": {"VCPU": 2}})})
    node.write("instances/b", **{"allocations.json": json.dumps({"n/numa1": {"VCPU": 3}})})
    assert node.amounts("VCPU") == {"n/numa0": 7, "n/numa1": 3}
    assert node.cloud.list_claims()[0]["state"] == "active"
    node.agent.set_instances({"c": {"n/numa0": {"VCPU": 4}}})
    assert node.amounts("VCPU") == {"n/numa0": 3, "n/numa1": 3}


def test_a_bare_entry_is_enough_to_tie_a_process_to_its_share(node):
    card = node.plug("GPU-a", "17")
    node.start(instances_dir=str(node.write("instances")), gpu_shares=True)
    select(node.cloud, "u1", gpus=0.5)
    node.write("instances", u1="")
    card.pids.append(node.process(7, "/jobs/u1"))
    assert node.look()["free"]["PGPU"] == 0.5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "u1.json is not JSON"),
        ('{"VCPU": 1}', "u1.VCPU: must be a mapping"),
        (None, "No such"),
    ],
)
def test_a_directory_that_cannot_be_read_is_not_an_empty_one(node, content, cause):
    if content:
        node.write("instances", **{"u1.json": content})
    host = node.start(instances_dir=str(node.folder / "instances"))
    assert cause in host["faults"]["n"]
    assert host["free"]["VCPU"] == 0
