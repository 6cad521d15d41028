"""Reads the gateway's own options, and those of nova.conf that say how Nova would schedule."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from oslo_config import cfg

from scheduler import _config
from scheduler._client import Json
from scheduler._model.amounts import Countable
from scheduler._model.input.parsing import without_nulls
from scheduler._model.stacks import EXTRA_SPECS, ISOLATING
from scheduler.errors import InvalidConfig


class Prefilter(enum.StrEnum):
    """Nova's request filters, each by the option in its `[scheduler]` that switches it on."""

    TENANT_AGGREGATES = "limit_tenants_to_placement_aggregate"
    TENANTS_NEED_ONE = "placement_aggregate_required_for_tenants"
    ISOLATED_AGGREGATES = "enable_isolated_aggregate_filtering"
    IMAGE_TYPES = "query_placement_for_image_type_support"
    IMAGE_METADATA = "image_metadata_prefilter"
    ROUTED_NETWORKS = "query_placement_for_routed_network_aggregates"


ANY_UNREAD_HINT = "hint:*"
_WAIVABLE = ("numa_topology", "pci_requests", "routed_networks", "img_hv_requested_version")

# With Nova's defaults.
_OF_NOVA: dict[str | None, list[cfg.Opt]] = {
    None: [
        cfg.StrOpt("default_availability_zone", default="nova"),
        cfg.IntOpt("long_rpc_timeout", default=1800),
    ],
    "scheduler": [
        cfg.IntOpt("max_attempts", default=3, min=1),
        *(cfg.BoolOpt(one.value, default=False) for one in Prefilter),
    ],
}

#: Says why a stack cannot be used, if it cannot.
StackValidator = Callable[[Json], str | None]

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
_SUBSTITUTES = {
    "HypervisorVersionWeigher": {
        "plugin": "NumericCapabilityWeigher",
        "capability": "hypervisor_version",
    }
}
#: What these would check is refused by that name instead, unless it is waived.
WAIVERS = {"NUMATopologyFilter": "numa_topology", "PciPassthroughFilter": "pci_requests"}
_FILTER_SCHEDULER_OPTIONS = [
    cfg.ListOpt("enabled_filters", default=["ComputeCapabilitiesFilter", "ImagePropertiesFilter"]),
    cfg.ListOpt("weight_classes", default=[_ALL_WEIGHERS]),
    cfg.BoolOpt("pci_in_placement", default=False),
    cfg.IntOpt("host_subset_size", default=1),
    *(option for some in _FILTER_OPTIONS.values() for option in some),
    *(cfg.FloatOpt(f"{key}_weight_multiplier", default=n) for key, n in _MULTIPLIERS.values()),
]


@dataclass(frozen=True, slots=True)
class Settings:
    poll_interval: float
    sweep_interval: float
    outage_timeout: float
    waived: frozenset[str]
    prefilters: frozenset[Prefilter]
    default_zone: str
    max_attempts: int
    long_rpc_timeout: float
    countable: Countable

    @classmethod
    def of(cls, own: cfg.ConfigOpts, nova: cfg.ConfigOpts) -> "Settings":
        for name in own.nova.waive:
            if not (name in _WAIVABLE or name.startswith("hint:")):
                raise InvalidConfig(
                    f"[nova] waive: {name!r} is none of {', '.join(_WAIVABLE)} and hint:NAME"
                )
        with naming_bad_values():
            return cls(
                poll_interval=own.nova.poll_interval,
                sweep_interval=own.nova.sweep_interval,
                outage_timeout=own.nova.outage_timeout,
                waived=frozenset(own.nova.waive),
                prefilters=frozenset(one for one in Prefilter if nova.scheduler[one.value]),
                default_zone=nova.default_availability_zone,
                max_attempts=nova.scheduler.max_attempts,
                long_rpc_timeout=nova.long_rpc_timeout,
                countable=own.scheduler.countable_capabilities,
            )


def read_nova_conf(paths: Sequence[str]) -> cfg.ConfigOpts:
    """Files and directories, as Nova's own services are given them."""
    try:
        conf = _config.load_foreign(paths)
    except InvalidConfig as problem:
        raise InvalidConfig(f"[nova] config_files: {problem}") from None
    for group, options in _OF_NOVA.items():
        conf.register_opts(options, group)
    return conf


@contextlib.contextmanager
def naming_bad_values() -> Iterator[None]:
    """oslo.config converts a value only when it is first read."""
    try:
        yield
    except cfg.NoSuchOptError:
        # What follows the $ is most likely part of a password.
        raise InvalidConfig("configuration: a $ names no option; write it as $$") from None
    except cfg.Error as problem:
        raise InvalidConfig(f"configuration: {problem}") from None


def isolating_filters(nova_conf: cfg.ConfigOpts) -> list[Json]:
    """Those that hold on every host, whatever its stack."""
    options = _read_filter_options(nova_conf)
    names = (name for name in options["enabled_filters"] if name in (*ISOLATING, EXTRA_SPECS))
    return [{"name": name, **_options_of(name, options)} for name in names]


def _read_filter_options(nova_conf: cfg.ConfigOpts) -> Json:
    nova_conf.register_opts(_FILTER_SCHEDULER_OPTIONS, _SECTION)
    with naming_bad_values():
        return {
            option.dest: nova_conf[_SECTION][option.dest] for option in _FILTER_SCHEDULER_OPTIONS
        }


def _options_of(name: str, options: Json) -> Json:
    return without_nulls({one.dest: options[one.dest] for one in _FILTER_OPTIONS.get(name, ())})


class NovaStack:
    """The stack that comes closest to a nova.conf's filters and weighers."""

    def __init__(self, nova_conf: cfg.ConfigOpts, validate: StackValidator) -> None:
        self.options = _read_filter_options(nova_conf)
        self._validate = validate
        #: Why each is left out.
        self.omitted_filters: list[str] = []
        self.omitted_weighers: list[str] = []
        self.stack = {"filters": list(self._filters()), "weighers": dict(self._weighers())}

    def _filters(self) -> Iterator[Json | str]:
        for name in self.options["enabled_filters"]:
            # A copy of an isolating filter's options would outlive a change to nova.conf.
            if name in (*WAIVERS, *ISOLATING):
                continue
            given = _options_of(name, self.options)
            entry = {"name": name, **given} if given else name
            if problem := self._validate({"filters": [entry]}):
                self.omitted_filters.append(problem)
            else:
                yield entry

    def _weighers(self) -> Iterator[tuple[str, Json | float]]:
        names = [path.rpartition(".")[2] for path in self.options["weight_classes"]]
        for name in _MULTIPLIERS if _ALL_WEIGHERS in names else names:
            entry: Json | float = {}
            if name in _MULTIPLIERS:
                entry = self.options[f"{_MULTIPLIERS[name][0]}_weight_multiplier"]
                if name in _SUBSTITUTES:
                    entry = _SUBSTITUTES[name] | {"multiplier": entry}
            if not (problem := self._validate({"weighers": {name: entry}})):
                yield name, entry
            elif entry != 0:
                self.omitted_weighers.append(problem)
