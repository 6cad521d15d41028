"""The probes that list the node's instances: from libvirt, or from a directory."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import tenacity

from scheduler._model.amounts import MEMORY_MB, PGPU, VCPU
from scheduler._model.input.documents import load_json
from scheduler.agent._probe_api import BaseProbe, ProbeError
from scheduler.agent._probes.gpu_state import provider_name
from scheduler.agent._subprocess import CommandFailed, output_of


class _DomainGone(ProbeError):
    pass


class LibvirtProbe(BaseProbe):
    """Lists libvirt's domains, running or stopped.

    It asks virsh, because libvirt's own files are private to root, and differ between drivers.
    """

    lists_instances = True
    enabled_by = "libvirt_uri"

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_DomainGone),
        stop=tenacity.stop_after_attempt(3),
        reraise=True,
    )
    def look(self) -> Mapping[str, Any]:
        uuids = self._virsh("list --all --uuid").decode().split()
        try:
            # One call for all. Its status is only that of the last, so they are counted.
            text = self._virsh("; ".join(f"dumpxml {uuid}" for uuid in uuids)) if uuids else b""
        except CommandFailed as problem:
            raise _DomainGone(str(problem)) from None
        domains = ElementTree.fromstring(b"<domains>%s</domains>" % text)
        instances = {domain.findtext("uuid"): self._allocations(domain) for domain in domains}
        if unread := set(uuids) - instances.keys():
            raise _DomainGone(f"cannot read the domain {min(unread)}")
        return {"instances": instances}

    def _virsh(self, commands: str) -> bytes:
        options = self.node.options
        virsh = ["virsh", "--readonly", "--quiet", "--connect", options.libvirt_uri]
        return output_of([*virsh, commands], options.probe_timeout)

    def _allocations(self, domain: ElementTree.Element) -> dict[str, dict[str, int]]:
        path = host = self.node.name
        nodes = {str(index): node for index, node in self.node.sysfs.numa_nodes().items()}
        pinning = domain.find("numatune/memory")
        if pinning is not None and (pinned := nodes.get(pinning.get("nodeset", ""))):
            path = f"{host}/{pinned.name}" if pinned.cpus else host
        vcpu = domain.find("vcpu")
        vcpus = 1 if vcpu is None else int(vcpu.get("current") or vcpu.text or 1)
        # libvirt writes memory in KiB, whatever unit it was given in.
        memory_mb = math.ceil(int(domain.findtext("memory", "0")) / 1024)
        allocations = {path: {VCPU: vcpus, MEMORY_MB: memory_mb}}
        for source in domain.findall("devices/hostdev[@type='pci']/source/address"):
            parts = (int(source.get(key, "0"), 16) for key in ("domain", "bus", "slot", "function"))
            address = "{:04x}:{:02x}:{:02x}.{:x}".format(*parts)
            if self.node.sysfs.may_be_gpu(address):
                allocations[f"{host}/{provider_name(address)}"] = {PGPU: 1}
        return allocations


class DirectoryProbe(BaseProbe):
    is_cheap = True
    lists_instances = True
    enabled_by = "instances_dir"

    def look(self) -> Mapping[str, Any]:
        return {
            "instances": {
                entry.name.removesuffix(".json"): _read_allocations(entry)
                for entry in sorted(Path(self.node.options.instances_dir).iterdir())
                if not entry.name.startswith((".", "_", "lost+found"))
            }
        }


def _read_allocations(entry: Path) -> object:
    file = entry / "allocations.json" if entry.is_dir() else entry
    try:
        return load_json(file.read_bytes() or "{}") if file.suffix == ".json" else {}
    except FileNotFoundError:
        return {}
    except ValueError as problem:
        raise ProbeError(f"{file} is not JSON: {problem}") from None
