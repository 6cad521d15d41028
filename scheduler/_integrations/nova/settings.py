"""Reads the gateway's own options, and those of nova.conf that say how Nova would schedule."""

import contextlib
import enum
from collections.abc import Iterator, Sequence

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

ALL_WEIGHERS = "all_weighers"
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
MULTIPLIERS = {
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
#: What these would check is refused by that name instead, unless it is waived.
WAIVERS = {"NUMATopologyFilter": "numa_topology", "PciPassthroughFilter": "pci_requests"}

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
    "filter_scheduler": [
        cfg.ListOpt(
            "enabled_filters", default=["ComputeCapabilitiesFilter", "ImagePropertiesFilter"]
        ),
        cfg.ListOpt("weight_classes", default=[ALL_WEIGHERS]),
        cfg.BoolOpt("pci_in_placement", default=False),
        cfg.IntOpt("host_subset_size", default=1),
        *(option for some in _FILTER_OPTIONS.values() for option in some),
        *(cfg.FloatOpt(f"{key}_weight_multiplier", default=n) for key, n in MULTIPLIERS.values()),
    ],
}


class Settings:
    def __init__(self, conf: cfg.ConfigOpts) -> None:
        own = conf.nova
        self.has_nova_conf = bool(own.config_files)
        self.nova_conf = nova = _read_nova_conf(own.config_files or conf.config_file)
        for name in own.waive:
            if not (name in _WAIVABLE or name.startswith("hint:")):
                raise InvalidConfig(
                    f"[nova] waive: {name!r} is none of {', '.join(_WAIVABLE)} and hint:NAME"
                )
        self.waived = frozenset[str](own.waive)
        self.poll_interval: float = own.poll_interval
        self.sweep_interval: float = own.sweep_interval
        self.outage_timeout: float = own.outage_timeout
        self.countable: Countable = conf.scheduler.countable_capabilities
        with naming_bad_values():
            self.prefilters = frozenset(one for one in Prefilter if nova.scheduler[one.value])
            self.default_zone: str = nova.default_availability_zone
            self.max_attempts: int = nova.scheduler.max_attempts
            self.long_rpc_timeout: float = nova.long_rpc_timeout
            #: The options of that section of nova.conf.
            self.filter_scheduler: Json = dict(nova.filter_scheduler)

    def isolating_filters(self) -> list[Json]:
        """Those that hold on every host, whatever its stack."""
        enabled = self.filter_scheduler["enabled_filters"]
        names = (name for name in enabled if name in (*ISOLATING, EXTRA_SPECS))
        return [{"name": name, **self.options_of(name)} for name in names]

    def options_of(self, filter_name: str) -> Json:
        options = _FILTER_OPTIONS.get(filter_name, ())
        return without_nulls({one.dest: self.filter_scheduler[one.dest] for one in options})


def _read_nova_conf(paths: Sequence[str]) -> cfg.ConfigOpts:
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
