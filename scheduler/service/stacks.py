"""Finds plugins, and builds stacks from them."""

import importlib.metadata
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from scheduler.engine.plugins import ColumnFilter, ColumnWeigher, HostFilter
from scheduler.engine.stack import Stack
from scheduler.errors import InvalidPolicy, Unavailable
from scheduler.model.parsing import suggest
from scheduler.model.policy import Policy, StackSpec

_BASES: dict[str, tuple[type, ...]] = {
    "filter": (HostFilter, ColumnFilter),
    "weigher": (ColumnWeigher,),
}


class Stacks:
    def __init__(self, plugin_modules: Collection[str]) -> None:
        self._plugin_modules = plugin_modules
        self._built: dict[str, tuple[StackSpec, Stack]] = {}

    def serving(self, policy: Policy, aggregate: str) -> Stack:
        """An aggregate's stack, built when it is first needed and when it has changed."""
        name, spec = policy.stack_of(aggregate)
        built = self._built.get(name)
        if not built or (built[0] is not spec and built[0] != spec):
            try:
                built = self._built[name] = spec, self.build(name, spec)
            except InvalidPolicy as problem:
                raise Unavailable(f"aggregate {aggregate!r} cannot be served: {problem}") from None
        return built[1]

    def build(self, name: str, spec: StackSpec) -> Stack:
        """Raises InvalidPolicy for a plugin that is missing, or that refuses its options."""
        filters = [
            (entry.name, self._create("filter", entry.name, entry.options, name))
            for entry in spec.filters
        ]
        weighers = [
            (plugin, self._create("weigher", plugin, entry.options, name), entry.multiplier)
            for plugin, entry in spec.weighers.items()
        ]
        return Stack(tuple(filters), tuple(weighers))

    def _create(self, kind: str, name: str, options: Mapping[str, Any], stack: str) -> Any:
        try:
            plugin = self._find(kind, name)
            if not (isinstance(plugin, type) and issubclass(plugin, _BASES[kind])):
                raise LookupError(f"is not a subclass of Host{kind.title()}")
            _check_options(plugin, options)
            return plugin(**options)
        except Exception as problem:
            plain = type(problem) in (LookupError, ValueError)
            cause = problem if plain else f"{type(problem).__name__}: {problem}"
            raise InvalidPolicy(f"stacks.{stack}.{kind}s.{name}: {cause}") from problem

    def _find(self, kind: str, name: str) -> object:
        installed = importlib.metadata.entry_points(group=f"scheduler.{kind}s")
        if name in installed.names:
            return installed[name].load()
        module, _, attribute = name.rpartition(".")
        if not module:
            raise LookupError(f"no such {kind} is installed{suggest(name, installed.names)}")
        if module not in self._plugin_modules:
            raise LookupError(f"[scheduler] plugin_modules does not list {module!r}")
        return getattr(importlib.import_module(module), attribute)


def _check_options(plugin: type, options: Mapping[str, Any]) -> None:
    parameters = inspect.signature(plugin).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option in options:
            if option not in parameters:
                raise LookupError(f"has no option {option!r}{suggest(option, parameters)}")
