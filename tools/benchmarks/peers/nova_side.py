"""Nova's filters and weighers alone: its host states are ready, and it asks no database."""

import time
import types
import uuid
from typing import Any

from nova import conf, objects

from tools.benchmarks.shapes import Json

objects.register_all()  # the scheduler's modules need them as they load

from nova.scheduler import host_manager  # noqa: E402

_OPTIONS = {
    "enabled_filters": [
        "ComputeFilter",
        "ComputeCapabilitiesFilter",
        "AggregateInstanceExtraSpecsFilter",
        "ImagePropertiesFilter",
        "ServerGroupAntiAffinityFilter",
    ],
    "weight_classes": [
        "nova.scheduler.weights.ram.RAMWeigher",
        "nova.scheduler.weights.cpu.CPUWeigher",
    ],
    "track_instance_changes": False,
}


class _WithoutDatabase(host_manager.HostManager):
    def refresh_cells_caches(self) -> None:
        pass

    def _init_aggregates(self) -> None:
        pass


class Nova:
    def __init__(self) -> None:
        conf.CONF([], default_config_files=[], default_config_dirs=[])
        for name, value in _OPTIONS.items():
            conf.CONF.set_override(name, value, "filter_scheduler")
        self._manager = _WithoutDatabase()
        always_up = types.SimpleNamespace(service_is_up=lambda service: True)
        self._manager.filter_obj_map["ComputeFilter"].servicegroup_api = always_up
        self._states: dict[str, Any] = {}

    def update(self, hosts: list[Json]) -> None:
        self._states |= {host["name"]: _state(host) for host in hosts}

    def rank(self, request: Json, names: list[str] | None = None) -> tuple[float, Json]:
        """The seconds that it takes on these hosts or on all, and the scores, best first."""
        spec, states = _spec(request), [self._states[name] for name in names or self._states]
        began = time.perf_counter()
        ranked = self._rank(states, spec, 0)
        return time.perf_counter() - began, _scores(ranked)

    def begin_bulk(self, request: Json) -> None:
        self._spec, self._survivors = _spec(request), list(self._states.values())

    def place_next(self, index: int, host: str) -> tuple[float, Json]:
        """One pass of Nova's loop. It takes `host`, so that both sides go on from one fleet."""
        taken = self._states[host]
        began = time.perf_counter()
        ranked = self._rank(self._survivors, self._spec, index)
        survivors = [weighed.obj for weighed in ranked]
        taken.consume_from_request(self._spec)
        seconds = time.perf_counter() - began
        # Nova's filter only reads the count of GPUs, and only for the first instance.
        taken.stats["gpus"] = str(int(taken.stats["gpus"]) - 1)
        self._survivors = [state for state in survivors if state.stats["gpus"] != "0"]
        return seconds, _scores([*ranked[:1], *(one for one in ranked if one.obj is taken)])

    def _rank(self, states: list[Any], spec: Any, index: int) -> list[Any]:
        passed = self._manager.get_filtered_hosts(states, spec, index)
        return self._manager.get_weighed_hosts(passed, spec)


def _scores(ranked: list[Any]) -> Json:
    return {weighed.obj.host: weighed.weight for weighed in ranked}


def _state(host: Json) -> Any:
    inventory, used, capabilities = host["inventory"], host["used"], host["capabilities"]
    state = host_manager.HostState(host["name"], host["name"], str(uuid.UUID(int=0)))
    state.service = {"disabled": False}
    state.total_usable_ram_mb = inventory["MEMORY_MB"]
    state.free_ram_mb = inventory["MEMORY_MB"] - used.get("MEMORY_MB", 0)
    state.vcpus_total, state.vcpus_used = inventory["VCPU"]["total"], used.get("VCPU", 0)
    state.cpu_allocation_ratio = inventory["VCPU"]["allocation_ratio"]
    state.hypervisor_type = capabilities["hypervisor_type"]
    gpus = inventory.get("PGPU", 0) - used.get("PGPU", 0)
    state.stats = {"gpus": str(gpus), "gpu_arch": capabilities["gpu_arch"]}
    return state


def _spec(request: Json) -> Any:
    unset = ("instance_group", "ignore_hosts", "force_hosts", "force_nodes")
    unset += ("requested_destination", "pci_requests", "numa_topology")
    return objects.RequestSpec(
        flavor=objects.Flavor(**request["flavor"], ephemeral_gb=0),
        image=objects.ImageMeta(properties=objects.ImageMetaProps()),
        instance_uuid=str(uuid.uuid4()),
        project_id=request["project_id"],
        scheduler_hints={},
        **dict.fromkeys(unset),
    )
