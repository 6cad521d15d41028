"""Times Nova's filters and weighers alone, with no database or Placement, and prints JSON."""

import importlib.metadata
import json
import sys
import time
import types
import uuid
from typing import Any

import workload

FILTERS = [
    "ComputeFilter",
    "ComputeCapabilitiesFilter",
    "AggregateInstanceExtraSpecsFilter",
    "ImagePropertiesFilter",
    "ServerGroupAntiAffinityFilter",
]
WEIGHERS = ["nova.scheduler.weights.ram.RAMWeigher", "nova.scheduler.weights.cpu.CPUWeigher"]


def refuse_the_network(event: str, _: object) -> None:
    """Importing nova connects a socket to an outside address, to guess `my_ip`."""
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("the benchmark uses no network")


def host_manager() -> Any:
    from nova import conf, objects

    objects.register_all()
    from nova.scheduler.host_manager import HostManager

    class WithoutDatabase(HostManager):
        def refresh_cells_caches(self) -> None:
            pass

        def _init_aggregates(self) -> None:
            pass

    conf.CONF([], default_config_files=[], default_config_dirs=[])
    conf.CONF.set_override("enabled_filters", FILTERS, "filter_scheduler")
    conf.CONF.set_override("weight_classes", WEIGHERS, "filter_scheduler")
    conf.CONF.set_override("track_instance_changes", False, "filter_scheduler")
    manager = WithoutDatabase()
    always_up = types.SimpleNamespace(service_is_up=lambda service: True)
    manager.filter_obj_map["ComputeFilter"].servicegroup_api = always_up
    return manager


def host_state(host: workload.Host) -> Any:
    from nova.scheduler.host_manager import HostState

    state = HostState(host.name, host.name, str(uuid.UUID(int=0)))
    state.service = {"disabled": False}
    state.total_usable_ram_mb, state.free_ram_mb = workload.RAM_MB, host.free_ram_mb
    state.vcpus_total, state.vcpus_used = workload.VCPUS, host.vcpus_used
    state.cpu_allocation_ratio = workload.CPU_RATIO
    state.hypervisor_type = host.hypervisor
    state.stats = {"gpus": str(host.gpus), "gpu_arch": host.gpu_arch}
    return state


def request_spec() -> Any:
    from nova import objects

    return objects.RequestSpec(
        flavor=objects.Flavor(**workload.FLAVOR, ephemeral_gb=0, extra_specs=workload.EXTRA_SPECS),
        image=objects.ImageMeta(properties=objects.ImageMetaProps()),
        instance_uuid=str(uuid.uuid4()),
        instance_group=None,
        scheduler_hints={},
        ignore_hosts=None,
        force_hosts=None,
        force_nodes=None,
        requested_destination=None,
    )


def main(hosts: int, runs: int) -> None:
    sys.addaudithook(refuse_the_network)
    manager, spec = host_manager(), request_spec()
    states = [host_state(host) for host in workload.make_fleet(hosts)]
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        ranked = manager.get_weighed_hosts(manager.get_filtered_hosts(states, spec, 0), spec)
        seconds.append(time.perf_counter() - began)
    scores = {weighed.obj.host: weighed.weight for weighed in ranked}
    version = importlib.metadata.version("nova")
    json.dump({"version": version, "seconds": seconds, "scores": scores}, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
