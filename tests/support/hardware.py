"""Machines for the agent to look at: a sysfs tree, a proc tree, and cards behind NVML."""

import shutil

import pynvml
import pytest

from scheduler import Simulation
from scheduler.agent import Publisher
from tests.support import nvml
from tests.support.cloud import write_config

#: The paths of a node's first two cards.
A, B = "n/gpu-0000:17:00.0", "n/gpu-0000:2a:00.0"
CONFIGURED = {"instance_type_extra_specs": "gpus:2"}


@pytest.fixture(autouse=True)
def plain_machine(isolated, tmp_path, monkeypatch):
    """Agents see none of this machine's NUMA nodes, NICs or GPUs, also as subprocesses."""
    (tmp_path / "sys").mkdir()
    monkeypatch.setenv("OS_AGENT__SYSFS_ROOT", str(tmp_path / "sys"))
    monkeypatch.setenv("OS_AGENT__PROBES", "cpu,memory,disk")


@pytest.fixture
def node(plain_machine, tmp_path, monkeypatch):
    monkeypatch.delenv("OS_AGENT__PROBES")
    node = Node(tmp_path)
    monkeypatch.setattr(pynvml, "nvmlLib", node.nvml)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return node


class Node:
    """The host `n`, and the scheduler that it reports to."""

    def __init__(self, folder):
        self.folder, self.state = folder, folder / "agent-state"
        self.nvml, self.cloud = nvml.Library(), Simulation()
        self.options = {"host": "n", "proc_root": folder / "proc", "state_dir": self.state}

    def config(self, **options):
        return write_config(self.folder / "node.conf", agent=self.options | options)

    def start(self, **options):
        """A new agent, which has reported once."""
        self.agent = Publisher(self.cloud, config_file=self.config(), **options)
        return self.look()

    def look(self):
        self.agent.publish()
        return self.cloud.get_host("n")

    def amounts(self, resource_class, key="free"):
        """By provider, after a new report."""
        providers = self.look()["providers"].items()
        return {path: s[resource_class][key] for path, s in providers if resource_class in s}

    def write(self, folder, **files):
        path = self.folder / folder
        path.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (path / name).write_text(f"{content}\n")
        return path

    def numa(self, index, cpus, total_mb, used_mb=0, cache_mb=0):
        mb = {"MemTotal": total_mb, "MemFree": total_mb - used_mb - cache_mb}
        mb |= {"Active(file)": cache_mb // 2, "Inactive(file)": cache_mb // 2, "Shmem": used_mb}
        lines = [f"Node {index} {key}: {amount * 1024:>12} kB" for key, amount in mb.items()]
        meminfo = "\n".join(["", *lines, f"Node {index} HugePages_Total:     0"])
        self.write(f"sys/devices/system/node/node{index}", cpulist=cpus, meminfo=meminfo)

    def two_sockets(self):
        self.write("sys/devices/system/cpu", online="0-15")
        self.numa(0, "0-3,8-11", 65536)
        self.numa(1, "4-7,12-15", 65536)

    def pci(self, address, driver, numa_node=-1, enable=1, vendor="0x10de", kind="0x030200"):
        files = {"vendor": vendor, "class": kind, "numa_node": numa_node, "enable": enable}
        link = self.write(f"sys/bus/pci/devices/{address}", **files) / "driver"
        link.unlink(missing_ok=True)
        if driver:
            link.symlink_to(self.write(f"sys/bus/pci/drivers/{driver}"))

    def plug(self, uuid, bus, numa_node=-1, **details):
        card = nvml.Card(uuid, f"0000:{bus}:00.0", **details)
        self.pci(card.address, "nvidia", numa_node)
        self.nvml.cards.append(card)
        return card

    def unplug(self, card):
        self.nvml.cards.remove(card)
        shutil.rmtree(self.folder / "sys/bus/pci/devices" / card.address)

    def process(self, pid, cgroup):
        self.write(f"proc/{pid}", cgroup=f"0::{cgroup}")
        return pid

    def nic(self, name, speed, numa_node=-1, operstate="up", **files):
        self.write(f"sys/class/net/{name}", speed=speed, operstate=operstate, **files)
        return self.write(f"sys/class/net/{name}/device", numa_node=numa_node)
