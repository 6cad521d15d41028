"""What becomes of the filters and weighers of a nova.conf that are not plugins here."""

#: Their work is done in every stack, so listing them adds nothing.
ALWAYS_DONE = {
    "filter": {
        "AggregateCoreFilter",
        "AggregateDiskFilter",
        "AggregateRamFilter",
        "AllHostsFilter",
        "AvailabilityZoneFilter",
        "ComputeFilter",
        "CoreFilter",
        "DiskFilter",
        "RamFilter",
        "RetryFilter",
        "ServerGroupAffinityFilter",
        "ServerGroupAntiAffinityFilter",
    },
    "weigher": {"ServerGroupSoftAffinityWeigher", "ServerGroupSoftAntiAffinityWeigher"},
}

_WHOLE_NODES = "the driver baremetal, which gives out whole nodes"
_ANY_NUMBER = "NumericCapabilityWeigher"

#: These cannot be honoured. Each has what to use in its place.
INSTEAD = {
    "filter": {
        "ExactCoreFilter": _WHOLE_NODES,
        "ExactDiskFilter": _WHOLE_NODES,
        "ExactRamFilter": _WHOLE_NODES,
        "MetricsFilter": "NumericCapabilityFilter, on a capability that the nodes report",
        "NUMATopologyFilter": "hw:numa_nodes alone, which every stack reads; none pins CPUs",
        "PciPassthroughFilter": "devices as inventory, which flavors claim with resources:CLASS",
        "TrustedFilter": "ComputeCapabilitiesFilter, on a capability that marks trusted hosts",
        "TypeAffinityFilter": "AggregateTypeAffinityFilter",
    },
    "weigher": {
        "all_weighers": "the weighers that you want by name, such as RAMWeigher and CPUWeigher",
        "BuildFailureWeigher": f"{_ANY_NUMBER} on failed_builds, with a negative multiplier",
        "CrossCellWeigher": "one ledger for each cell",
        "HypervisorVersionWeigher": f"{_ANY_NUMBER} on hypervisor_version",
        "ImagePropertiesWeigher": "AggregateImagePropertiesIsolation, which is a filter",
        "MetricsWeigher": f"{_ANY_NUMBER}, on a capability that the nodes report",
        "PCIWeigher": "FragmentationWeigher, or GPUWeigher with a negative multiplier",
    },
}


def short_name(name: str) -> str:
    """nova.conf names weighers by dotted path."""
    return name.rpartition(".")[2] if name.startswith("nova.scheduler.") else name
