"""Finds a plugin by name, and creates it with checked options."""

import importlib.metadata
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from scheduler._engine.plugins.base import ColumnFilter, ColumnWeigher, Plugin
from scheduler._engine.plugins.hints import OVERRIDES, Hint
from scheduler._engine.plugins.ordering import ColumnDriver
from scheduler._engine.plugins.site import Driver, HostFilter, HostWeigher, SitePlugin
from scheduler._engine.plugins.stack import DriverAdapter, FilterAdapter, WeigherAdapter
from scheduler._model.input.parsing import parse, schema_of, suggest
from scheduler._model.stacks import ISOLATING, short_name
from scheduler.errors import InvalidPolicy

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


#: The base of a site's plugins of each kind, and that of the built-in ones.
_BASES: dict[str, tuple[type[SitePlugin], type[Plugin]]] = {
    "driver": (Driver, ColumnDriver),
    "filter": (HostFilter, ColumnFilter),
    "weigher": (HostWeigher, ColumnWeigher),
}
_ADAPTERS: dict[str, Any] = {
    "driver": DriverAdapter,
    "filter": FilterAdapter,
    "weigher": WeigherAdapter,
}

# Listing entry points reads every installed package, so it is done again only for a new name.
_installed: dict[str, importlib.metadata.EntryPoints] = {}


def find(kind: str, name: str, plugin_modules: Collection[str]) -> Any:
    """A plugin's class, or None for one of Nova's whose work is always done."""
    name = short_name(name)
    module, _, attribute = name.rpartition(".")
    if kind not in _installed or not (module in plugin_modules or _is_known(kind, name)):
        _installed[kind] = importlib.metadata.entry_points(group=f"scheduler.{kind}s")
    installed, always_done = _installed[kind], ALWAYS_DONE.get(kind, set())
    if name in installed.names:
        plugin = installed[name].load()
    elif name in always_done:
        return None
    elif instead := INSTEAD.get(kind, {}).get(name):
        raise InvalidPolicy(f"cannot be honoured here; use {instead}")
    elif not module:
        for other in _BASES.keys() - {kind}:
            if name in importlib.metadata.entry_points(group=f"scheduler.{other}s").names:
                raise InvalidPolicy(f"is a {other}, not a {kind}")
        known = installed.names | always_done
        raise InvalidPolicy(f"no such {kind} is installed{suggest(name, known)}")
    elif module not in plugin_modules:
        raise InvalidPolicy(f"[scheduler] plugin_modules does not list {module!r}")
    else:
        classes = vars(importlib.import_module(module))
        if attribute not in classes:
            raise InvalidPolicy(f"{module} has no such class{suggest(attribute, classes)}")
        plugin = classes[attribute]
    public, built_in = _BASES[kind]
    if not (isinstance(plugin, type) and issubclass(plugin, (public, built_in))):
        raise InvalidPolicy(f"is not a subclass of {public.__name__}")
    return plugin


def create(kind: str, plugin: type[Plugin | SitePlugin], options: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(plugin, eval_str=True).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option in options:
            if option not in parameters:
                raise InvalidPolicy(f"has no option {option!r}{suggest(option, parameters)}")
    typed = {name: p for name, p in parameters.items() if _is_typed(p)}
    given = {name: value for name, value in options.items() if name in typed}
    checked = parse(schema_of(plugin.__name__, typed.values()), given, InvalidPolicy)
    created = plugin(**{**options, **dict(checked)})
    return _ADAPTERS[kind](created) if isinstance(created, SitePlugin) else created


def hints_of(plugin: Plugin, name: str) -> tuple[Hint, ...]:
    usual_kind = "soft" if isinstance(plugin, ColumnWeigher) else "hard"
    hints = []
    for declared in plugin.describe_hints():
        try:
            hint = parse(Hint, {"kind": usual_kind, **declared, "plugin": name}, InvalidPolicy)
        except InvalidPolicy as problem:
            raise InvalidPolicy(f"describe_hints(): {problem}") from None
        if hint.name in OVERRIDES:
            raise InvalidPolicy(f"describe_hints(): the name {hint.name!r} is reserved")
        if hint.kind == "soft" and not plugin.judges_hints:
            raise InvalidPolicy(f"has the soft hint {hint.name!r}, so it must define honors()")
        hints.append(hint)
    return tuple(hints)


def _is_known(kind: str, name: str) -> bool:
    return name in _installed[kind].names or name in ALWAYS_DONE.get(kind, ())


def _is_typed(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    return parameter.annotation is not parameter.empty and not is_variadic
