"""The stack that comes closest to a nova.conf's filters and weighers."""

from collections.abc import Callable, Iterator

from oslo_config import cfg

from scheduler._integrations.nova.api import Json
from scheduler._integrations.nova.settings import naming_bad_values
from scheduler._model.input.parsing import without_nulls
from scheduler._model.isolation import EXTRA_SPECS, ISOLATING

#: Says why a stack cannot be used, if it cannot.
Vet = Callable[[Json], str | None]

_SECTION = "filter_scheduler"
_ALL_WEIGHERS = "all_weighers"
_INSTANCES = [cfg.IntOpt("max_instances_per_host")]
_IO_OPS = [cfg.IntOpt("max_io_ops_per_host")]
#: They have the same names and defaults here.
_FILTER_OPTIONS: dict[str, list[cfg.Opt]] = {
    "NumInstancesFilter": list(_INSTANCES),
    "AggregateNumInstancesFilter": list(_INSTANCES),
    "IoOpsFilter": list(_IO_OPS),
    "AggregateIoOpsFilter": list(_IO_OPS),
    "ImagePropertiesFilter": [cfg.StrOpt("image_properties_default_architecture")],
    "IsolatedHostsFilter": [
        cfg.ListOpt("isolated_hosts"),
        cfg.ListOpt("isolated_images"),
        cfg.BoolOpt("restrict_isolated_hosts_to_isolated_images"),
    ],
    "AggregateImagePropertiesIsolation": [
        cfg.StrOpt("aggregate_image_properties_isolation_namespace"),
        cfg.StrOpt("aggregate_image_properties_isolation_separator"),
    ],
}
#: Each of Nova's weighers that has a multiplier: that option's prefix, and its default.
_MULTIPLIERS = {
    "RAMWeigher": ("ram", 1.0),
    "CPUWeigher": ("cpu", 1.0),
    "DiskWeigher": ("disk", 1.0),
    "IoOpsWeigher": ("io_ops", -1.0),
    "NumInstancesWeigher": ("num_instances", 0.0),
    "HypervisorVersionWeigher": ("hypervisor_version", 1.0),
    "BuildFailureWeigher": ("build_failure", 1e6),
    "PCIWeigher": ("pci", 1.0),
    "ImagePropertiesWeigher": ("image_props", 0.0),
}
_STAND_INS = {
    "HypervisorVersionWeigher": {
        "plugin": "NumericCapabilityWeigher",
        "capability": "hypervisor_version",
    }
}
#: What these would check is refused by that name instead, unless it is waived.
WAIVERS = {"NUMATopologyFilter": "numa_topology", "PciPassthroughFilter": "pci_requests"}
_USUAL_FILTERS = ["ComputeCapabilitiesFilter", "ImagePropertiesFilter"]
_OPTIONS = [
    cfg.ListOpt("enabled_filters", default=_USUAL_FILTERS),
    cfg.ListOpt("weight_classes", default=[_ALL_WEIGHERS]),
    cfg.BoolOpt("pci_in_placement", default=False),
    cfg.IntOpt("host_subset_size", default=1),
    *(option for some in _FILTER_OPTIONS.values() for option in some),
    *(cfg.FloatOpt(f"{key}_weight_multiplier", default=n) for key, n in _MULTIPLIERS.values()),
]


def isolating_filters(nova_conf: cfg.ConfigOpts) -> list[Json]:
    """Those that hold on every host, whatever its stack."""
    options = _read(nova_conf)
    names = (name for name in options["enabled_filters"] if name in (*ISOLATING, EXTRA_SPECS))
    return [{"name": name, **_options_of(name, options)} for name in names]


def _read(nova_conf: cfg.ConfigOpts) -> Json:
    nova_conf.register_opts(_OPTIONS, _SECTION)
    with naming_bad_values():
        return {option.dest: nova_conf[_SECTION][option.dest] for option in _OPTIONS}


def _options_of(name: str, options: Json) -> Json:
    return without_nulls({one.dest: options[one.dest] for one in _FILTER_OPTIONS.get(name, ())})


class Stacking:
    def __init__(self, nova_conf: cfg.ConfigOpts, vet: Vet) -> None:
        self.options = _read(nova_conf)
        self._vet = vet
        #: Why each is left out.
        self.lost_filters: list[str] = []
        self.lost_weighers: list[str] = []
        self.stack = {"filters": list(self._filters()), "weighers": dict(self._weighers())}

    def _filters(self) -> Iterator[Json | str]:
        for name in self.options["enabled_filters"]:
            # A copy of an isolating filter's options would outlive a change to nova.conf.
            if name in (*WAIVERS, *ISOLATING):
                continue
            given = _options_of(name, self.options)
            entry = {"name": name, **given} if given else name
            if problem := self._vet({"filters": [entry]}):
                self.lost_filters.append(problem)
            else:
                yield entry

    def _weighers(self) -> Iterator[tuple[str, Json | float]]:
        names = [path.rpartition(".")[2] for path in self.options["weight_classes"]]
        for name in _MULTIPLIERS if _ALL_WEIGHERS in names else names:
            entry: Json | float = {}
            if name in _MULTIPLIERS:
                entry = self.options[f"{_MULTIPLIERS[name][0]}_weight_multiplier"]
                entry = _STAND_INS[name] | {"multiplier": entry} if name in _STAND_INS else entry
            if not (problem := self._vet({"weighers": {name: entry}})):
                yield name, entry
            elif entry != 0:
                self.lost_weighers.append(problem)
