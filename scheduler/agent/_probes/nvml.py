"""Reads NVIDIA cards through NVML. Importing it needs nvidia-ml-py."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from scheduler.agent._probes.gpu_state import Card, CardReading, NvmlScan, Slice

_UNSUPPORTED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED,
)
_FATAL = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# A card that has fallen off the bus also answers so, when it is opened.
_GONE = (*_FATAL, pynvml.NVML_ERROR_UNKNOWN)

#: Gives a process's control group, or "".
CgroupOf = Callable[[int], str]


def scan_cards(cgroup_of: CgroupOf) -> NvmlScan:
    """A card that cannot even say which it is, is left out."""
    scan = NvmlScan()
    try:
        # Afresh each time: an open library keeps a card from being reset, or handed to a VM.
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                try:
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    uuid = pynvml.nvmlDeviceGetUUID(handle)
                    scan.readings[uuid] = _read(handle, uuid, cgroup_of)
                except pynvml.NVMLError as problem:
                    scan.trouble = f"NVML: {problem}"
                    scan.is_conclusive &= problem.value in _GONE
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as problem:
        return NvmlScan(is_open=False, trouble=f"NVML: {problem}", is_conclusive=False)
    return scan


def _read(handle: Any, uuid: str, cgroup_of: CgroupOf) -> CardReading:
    pci = _if_supported(pynvml.nvmlDeviceGetPciInfo, handle)
    # NVML writes the domain with eight digits, and Linux with four. A sandbox may hide it all.
    address = f"{pci.domain:04x}:{pci.busId.partition(':')[2].lower()}" if pci else uuid
    reading = CardReading(Card(address=address))
    try:
        reading.card = reading.card.but(model=pynvml.nvmlDeviceGetName(handle))
        # A card in MIG mode tells only a privileged user.
        with contextlib.suppress(pynvml.NVMLError_NoPermission):
            if memory := _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle):
                reading.card = reading.card.but(memory_mb=memory.total >> 20)
        reading.card = reading.card.but(fault=next(_hardware_faults(handle), ""))
        mode = _if_supported(pynvml.nvmlDeviceGetMigMode, handle)
        if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            slices = dict(_slices(handle, address))
            reading.card = reading.card.but(slices=tuple(sorted(slices, key=lambda s: s.name)))
            reading.cgroups = {part.uuid: _cgroups(its, cgroup_of) for part, its in slices.items()}
        else:
            reading.card = reading.card.but(slices=None)
            reading.cgroups = {uuid: _cgroups(handle, cgroup_of)}
    except pynvml.NVMLError as problem:
        reading.trouble = f"cannot be read: {problem}"
        if problem.value in _FATAL:
            reading.card = reading.card.but(fault=f"lost: {problem}")
    return reading


def _hardware_faults(handle: Any) -> Iterator[str]:
    kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if errors := _if_supported(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind):
        yield f"uncorrected ECC errors: {errors}"
    _, _, is_pending, has_failed = (
        _if_supported(pynvml.nvmlDeviceGetRemappedRows, handle) or [0] * 4
    )
    if has_failed:
        yield "remapping a row of its memory failed"
    if is_pending:
        yield "needs a reset, to remap a row of its memory"
    if _if_supported(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle):
        yield "needs a reset, to retire a page of its memory"


def _slices(card: Any, address: str) -> Iterator[tuple[Slice, Any]]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
        except pynvml.NVMLError_NotFound:
            continue
        # The index shifts as other slices come and go. These two last as long as the slice.
        gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
        compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(handle)
        part = Slice(
            name=f"mig-{address}-{gpu_instance}-{compute_instance}",
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            profile=pynvml.nvmlDeviceGetName(handle).rpartition("MIG ")[2],
        )
        yield part, handle


def _cgroups(handle: Any, cgroup_of: CgroupOf) -> list[str] | None:
    if (pids := _pids(handle)) is None:
        return None
    cgroups = {pid: cgroup_of(pid) for pid in pids}
    # One that has just exited has none, and must not pass for a stranger.
    if not all(cgroups.values()) and (pids := _pids(handle)) is None:
        return None
    return [cgroups.get(pid) or cgroup_of(pid) for pid in pids]


def _pids(handle: Any) -> list[int] | None:
    compute, graphics = _processes(handle, "Compute"), _processes(handle, "Graphics")
    return None if compute is None else [process.pid for process in compute + (graphics or [])]


def _processes(handle: Any, kind: str) -> Any:
    for version in 3, 2:
        call = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v{version}")
        if (processes := _if_supported(call, handle)) is not None:
            return processes
    return None


def _if_supported(call: Callable[..., Any], *arguments: object) -> Any:
    """None for a reading that this card or driver does not have."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as problem:
        if problem.value in _UNSUPPORTED:
            return None
        raise
    except pynvml.NVMLLibraryMismatchError:
        return None  # how pynvml puts FUNCTION_NOT_FOUND, for some calls
