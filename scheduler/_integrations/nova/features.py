"""The resources and traits that Nova derives from a flavor's `hw:` specs and from an image."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

import os_traits

from scheduler._integrations.nova import settings
from scheduler._integrations.nova.objects import RequestSpec
from scheduler.errors import InvalidRequest

_ENCRYPTION_TRAITS = {
    "amd-sev": "HW_CPU_X86_AMD_SEV",
    "amd-sev-es": "HW_CPU_X86_AMD_SEV_ES",
    "amd-sev-snp": "HW_CPU_X86_AMD_SEV_SNP",
    "intel-tdx": "HW_CPU_X86_INTEL_TDX",
}
#: The trait that a feature needs of some provider, by its key and its value.
_TRAITS = {
    ("os:secure_boot", "required"): "COMPUTE_SECURITY_UEFI_SECURE_BOOT",
    ("hw:maxphysaddr_mode", "passthrough"): "COMPUTE_ADDRESS_SPACE_PASSTHROUGH",
    ("hw:maxphysaddr_mode", "emulate"): "COMPUTE_ADDRESS_SPACE_EMULATED",
    ("hw:pci_numa_affinity_policy", "socket"): "COMPUTE_SOCKET_PCI_NUMA_AFFINITY",
    ("hw:cpu_thread_policy", "require"): "HW_CPU_HYPERTHREADING",
    ("hw:cpu_thread_policy", "isolate"): "!HW_CPU_HYPERTHREADING",
}
_IMAGE_TRAITS = {
    "hw_cdrom_bus": "COMPUTE_STORAGE_BUS",
    "hw_disk_bus": "COMPUTE_STORAGE_BUS",
    "hw_video_model": "COMPUTE_GRAPHICS_MODEL",
    "hw_vif_model": "COMPUTE_NET_VIF_MODEL",
    "hw_architecture": "HW_ARCH",
    "hw_emulation_architecture": "COMPUTE_ARCH",
    "hw_viommu_model": "COMPUTE_VIOMMU",
}
_TRUE = ("1", "t", "true", "on", "y", "yes")


class Features:
    """The compute API has refused any flavor and image that disagree."""

    def __init__(self, spec: RequestSpec) -> None:
        self._spec = spec

    def resources(self) -> dict[str, int]:
        """Each replaces what the flavor has of its class."""
        spec, amounts = self._spec, Counter[str]()
        if (policy := self._value("hw:cpu_policy")) in ("dedicated", "mixed"):
            cells = spec.numa_topology.cells if spec.numa_topology else ()
            pinned = sum(len(cell.pcpuset) for cell in cells)
            pinned = spec.flavor.vcpus if policy == "dedicated" else pinned
            emulator = self._value("hw:emulator_threads_policy") == "isolate"
            amounts.update(VCPU=spec.flavor.vcpus - pinned, PCPU=pinned + emulator)
        if self._is_on("hw:mem_encryption"):
            amounts["MEM_ENCRYPTION_CONTEXT"] = 1
        for label in filter(None, map(str.strip, self._value("hw:pmem").split(","))):
            amounts[f"CUSTOM_PMEM_NAMESPACE_{_as_a_name(label)}"] += 1
        return dict(amounts)

    def traits(self) -> Iterator[str]:
        """Those that the providers of the unsuffixed group must have between them, or must not."""
        yield from self._spec.image.properties.get("traits_required") or ()
        yield from (trait for (key, value), trait in _TRAITS.items() if self._value(key) == value)
        if self._is_on("hw:firmware_stateless") and self._value("hw:firmware_type") == "uefi":
            yield "COMPUTE_SECURITY_STATELESS_FIRMWARE"
        if version := self._value("hw:tpm_version"):
            model = (self._value("hw:tpm_model") or "tpm-tis").removeprefix("tpm-")
            yield from (f"COMPUTE_SECURITY_TPM_{_as_a_name(part)}" for part in (version, model))
        if self._is_on("hw:mem_encryption"):
            model = self._value("hw:mem_encryption_model") or "amd-sev"
            if model not in _ENCRYPTION_TRAITS:
                raise InvalidRequest(f"hw:mem_encryption_model: {model!r} is not known")
            yield _ENCRYPTION_TRAITS[model]

    def root_traits(self, prefilters: Collection[str]) -> Iterator[str]:
        """Those that Nova's request filters ask of the host itself."""
        spec = self._spec
        if self._value("accel:device_profile"):
            yield "COMPUTE_ACCELERATORS"
        if self._is_on("hw:virtio_packed_ring"):
            yield "COMPUTE_NET_VIRTIO_PACKED"
        if self._value("hw:sound_model") == "virtio":
            yield "COMPUTE_SOUND_MODEL_VIRTIO"
        if self._value("hw:tpm_version"):
            security = self._value("hw:tpm_secret_security") or "user"
            yield f"COMPUTE_SECURITY_TPM_SECRET_SECURITY_{_as_a_name(security)}"
        if self._is_on("hw:ephemeral_encryption"):
            yield "COMPUTE_EPHEMERAL_ENCRYPTION"
            if kind := self._value("hw:ephemeral_encryption_format"):
                yield f"COMPUTE_EPHEMERAL_ENCRYPTION_{_as_a_name(kind)}"
        devices = (one for request in spec.pci_requests.requests for one in request.spec)
        if any(str(device.get("remote_managed")).lower() in _TRUE for device in devices):
            yield "COMPUTE_REMOTE_MANAGED_PORTS"
        if settings.IMAGE_TYPES in prefilters and not spec.is_bfv:
            yield from _if_standard([f"COMPUTE_IMAGE_TYPE_{_as_a_name(spec.image.disk_format)}"])
        if settings.IMAGE_METADATA in prefilters:
            given = {key: spec.image.properties.get(key) for key in _IMAGE_TRAITS}
            named = [
                f"{_IMAGE_TRAITS[k]}_{_as_a_name(value)}" for k, value in given.items() if value
            ]
            yield from _if_standard(named)

    def _value(self, key: str) -> str:
        return next(self._values(key), "")

    def _is_on(self, key: str) -> bool:
        return any(value.strip().lower() in _TRUE for value in self._values(key))

    def _values(self, key: str) -> Iterator[str]:
        """The flavor's, and then the image's."""
        spec = self._spec
        both = spec.flavor.extra_specs.get(key), spec.image.properties.get(key.replace(":", "_"))
        return (str(value) for value in both if value)


def _as_a_name(text: object) -> str:
    return re.sub("[^A-Z0-9]+", "_", str(text).upper())


def _if_standard(traits: list[str]) -> list[str]:
    """As in Nova, a value that has no trait leaves the whole filter out."""
    return traits if all(hasattr(os_traits, trait) for trait in traits) else []
