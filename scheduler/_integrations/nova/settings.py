"""Reads the gateway's own options, and those of nova.conf that say how Nova would schedule."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from oslo_config import cfg

from scheduler import _config
from scheduler._model.amounts import Countable
from scheduler.errors import InvalidConfig

#: Nova's request filters that its `[scheduler]` section switches on.
TENANT_AGGREGATES = "limit_tenants_to_placement_aggregate"
TENANTS_NEED_ONE = "placement_aggregate_required_for_tenants"
ISOLATED_AGGREGATES = "enable_isolated_aggregate_filtering"
IMAGE_TYPES = "query_placement_for_image_type_support"
IMAGE_METADATA = "image_metadata_prefilter"
ROUTED_NETWORKS = "query_placement_for_routed_network_aggregates"
_PREFILTERS = (
    TENANT_AGGREGATES,
    TENANTS_NEED_ONE,
    ISOLATED_AGGREGATES,
    IMAGE_TYPES,
    IMAGE_METADATA,
    ROUTED_NETWORKS,
)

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
        *(cfg.BoolOpt(name, default=False) for name in _PREFILTERS),
    ],
}


@dataclass(frozen=True, slots=True)
class Settings:
    poll_interval: float = 5
    sweep_interval: float = 300
    outage_timeout: float = 30
    waived: frozenset[str] = frozenset()
    prefilters: frozenset[str] = frozenset()
    default_zone: str = "nova"
    max_attempts: int = 3
    long_rpc_timeout: float = 1800
    countable: Countable = field(default_factory=dict)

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
                prefilters=frozenset(name for name in _PREFILTERS if nova.scheduler[name]),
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
