"""What becomes of the filters and weighers of a nova.conf that are not plugins here."""

from scheduler._model.isolation import ISOLATING

#: Their work is done in every stack, so listing them adds nothing.
ALWAYS_DONE = {
    "filter": {
        *ISOLATING,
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
        "PciPassthroughFilter": "pci_aliases in the fleet file, which every stack reads",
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
        "PCIWeigher": "DeviceWeigher, which keeps other instances off hosts with devices",
    },
}
