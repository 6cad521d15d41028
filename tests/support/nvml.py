"""A stand-in for libnvidia-ml. It sits under the real pynvml, and answers its C calls."""

import ctypes
import functools
from dataclasses import dataclass, field

import pynvml

MB = 2**20


@dataclass(eq=False)
class Slice:
    uuid: str
    profile: str
    gpu_instance: int
    pids: list = field(default_factory=list)
    compute_instance: int = 0
    errors: dict = field(default_factory=dict)

    @property
    def model(self):
        return f"NVIDIA H100 80GB HBM3 MIG {self.profile}"


@dataclass(eq=False)
class Card:
    uuid: str
    address: str
    model: str = "NVIDIA H100 80GB HBM3"
    memory_mb: int = 81559
    pids: list = field(default_factory=list)
    graphics_pids: list = field(default_factory=list)
    #: In MIG mode, what is at each index.
    slices: list | None = None
    ecc_errors: int = 0
    remapping: tuple = (0, 0, 0, 0)
    #: The status of the calls that fail, by a part of their name. An H100 retires no pages.
    errors: dict = field(default_factory=lambda: {"Retired": pynvml.NVML_ERROR_NOT_SUPPORTED})


class Library:
    def __init__(self):
        self.cards, self.sessions, self.inits = [], 0, 0
        self.on_init = lambda: pynvml.NVML_SUCCESS
        self._handles = [None]

    def __getattr__(self, symbol):
        """An AttributeError is how ctypes says that a library lacks a function."""
        name = symbol.removeprefix("nvml").removeprefix("Device")
        method = object.__getattribute__(self, _FUNCTIONS.get(name, symbol))
        return functools.partial(self._call, name, method)

    def _call(self, name, method, *arguments):
        if not self.sessions and name != "InitWithFlags":
            return pynvml.NVML_ERROR_UNINITIALIZED
        arguments = [getattr(argument, "_obj", argument) for argument in arguments]
        if name == "GetHandleByIndex_v2":
            arguments[0] = self.cards[arguments[0].value]
        elif arguments and isinstance(arguments[0], pynvml.c_nvmlDevice_t):
            arguments[0] = self._handles[ctypes.cast(arguments[0], ctypes.c_void_p).value]
        errors = getattr(arguments[0], "errors", {}) if arguments else {}
        failure = next((status for part, status in errors.items() if part in name), None)
        return failure or method(*arguments) or pynvml.NVML_SUCCESS

    def init(self, flags):
        self.inits += 1
        status = self.on_init()
        self.sessions += not status
        return status

    def shutdown(self):
        self.sessions -= 1

    def count(self, out):
        out.value = len(self.cards)

    def handle(self, device, out):
        self._handles.append(device)
        ctypes.c_void_p.from_buffer(out).value = len(self._handles) - 1

    def uuid(self, device, out, size):
        out.value = device.uuid.encode()

    def name(self, device, out, size):
        out.value = device.model.encode()

    def pci(self, card, out):
        out.domain, out.busId = int(card.address[:4], 16), f"0000{card.address.upper()}"

    def memory(self, card, out):
        out.total = card.memory_mb * MB

    def ecc_errors(self, card, kind, counter, out):
        wanted = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        # Corrected errors, and those of its whole life, are no reason to stop using a card.
        out.value = card.ecc_errors if (kind.value, counter.value) == wanted else 99

    def remapped_rows(self, card, *outs):
        for out, value in zip(outs, card.remapping, strict=True):
            out.value = value

    def retirement_pending(self, card, out):
        out.value = pynvml.NVML_FEATURE_ENABLED

    def mig_mode(self, card, current, pending):
        current.value = pending.value = card.slices is not None

    def most_slices(self, card, out):
        out.value = 7

    def slice_handle(self, card, index, out):
        if index.value >= len(card.slices) or card.slices[index.value] is None:
            return pynvml.NVML_ERROR_NOT_FOUND
        return self.handle(card.slices[index.value], out)

    def gpu_instance(self, part, out):
        out.value = part.gpu_instance

    def compute_instance(self, part, out):
        out.value = part.compute_instance

    def processes(self, device, count, out):
        return self._list(device.pids, count, out)

    def graphics_processes(self, device, count, out):
        if isinstance(device, Slice):
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        return self._list(device.graphics_pids, count, out)

    def _list(self, pids, count, out):
        room, count.value = count.value, len(pids)
        if room < len(pids):
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        for index, pid in enumerate(pids):
            out[index].pid = pid
        return None


_FUNCTIONS = {
    "InitWithFlags": "init",
    "Shutdown": "shutdown",
    "GetCount_v2": "count",
    "GetHandleByIndex_v2": "handle",
    "GetUUID": "uuid",
    "GetName": "name",
    "GetPciInfo_v3": "pci",
    "GetMemoryInfo": "memory",
    "GetTotalEccErrors": "ecc_errors",
    "GetRemappedRows": "remapped_rows",
    "GetRetiredPagesPendingStatus": "retirement_pending",
    "GetMigMode": "mig_mode",
    "GetMaxMigDeviceCount": "most_slices",
    "GetMigDeviceHandleByIndex": "slice_handle",
    "GetGpuInstanceId": "gpu_instance",
    "GetComputeInstanceId": "compute_instance",
    "GetComputeRunningProcesses_v3": "processes",
    "GetComputeRunningProcesses_v2": "processes",
    "GetGraphicsRunningProcesses_v3": "graphics_processes",
    "GetGraphicsRunningProcesses_v2": "graphics_processes",
}
