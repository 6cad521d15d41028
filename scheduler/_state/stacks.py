"""Builds stacks from what the policy says of them."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from scheduler._engine.fleet.columns import LruCache
from scheduler._engine.plugins.base import ColumnWeigher
from scheduler._engine.plugins.hints import FILTERS, STACK
from scheduler._engine.plugins.stack import NamedPlugin, Stack
from scheduler._model.input.parsing import parse, suggest
from scheduler._model.policy import Policy
from scheduler._model.stacks import (
    ISOLATING,
    PluginEntry,
    StackSpec,
    WeigherEntry,
    options_of,
    short_name,
)
from scheduler._state import plugin_loader
from scheduler.errors import InvalidPolicy, InvalidRequest, Unavailable
from scheduler.filters._aggregates import AggregateInstanceExtraSpecsFilter, ScopedMetadataFilter
from scheduler.filters._capabilities import ComputeCapabilitiesFilter, ScopedCapabilitiesFilter

_IMPROVISED_KEPT = 32
#: For a stack that lacks one of these filters, what reads the specs that have its scope.
_STAND_INS = {
    ComputeCapabilitiesFilter: ScopedCapabilitiesFilter(),
    AggregateInstanceExtraSpecsFilter: ScopedMetadataFilter(),
}


class Stacks:
    def __init__(self, plugin_modules: Collection[str]) -> None:
        self._plugin_modules = plugin_modules
        self._built: dict[str, tuple[StackSpec, Stack]] = {}
        self._improvised: LruCache[Stack] = LruCache(_IMPROVISED_KEPT)
        #: A policy, and what was amiss with it. After a restore, its version may be another's.
        self._reviewed: tuple[Policy, dict[str, str]] | None = None

    def serving(
        self,
        policy: Policy,
        aggregate: str,
        hints: Mapping[str, Any] = {},
        before_loading: Callable[[], None] = lambda: None,
    ) -> Stack:
        """An aggregate's stack, or the one that a request's hints put in its place."""
        is_named = STACK.name in hints
        name = STACK.read(hints[STACK.name]) if is_named else policy.stack_of(aggregate)[0]
        if is_named and name not in policy.stack_names:
            raise _in_the_hints(
                f"stack: no stack is named {name!r}{suggest(name, policy.stack_names)}"
            )
        spec = policy.stack(name)
        if FILTERS.name in hints:
            before_loading()
            return self._with_filters(name, spec, hints[FILTERS.name])
        built = self._built.get(name)
        if not built or (built[0] is not spec and built[0] != spec):
            before_loading()
            try:
                built = self._built[name] = spec, self.build(name, spec)
            except InvalidPolicy as problem:
                raise Unavailable(f"aggregate {aggregate!r} cannot be served: {problem}") from None
        return built[1]

    def problems(self, policy: Policy, serves: Callable[[str], bool]) -> dict[str, str]:
        """Load the stacks of the aggregates served, and say why for each that will not load."""
        # Looking for a missing plugin scans every installed package, while calls wait.
        if not self._reviewed or self._reviewed[0] is not policy:
            problems = {}
            for name in filter(serves, policy.governing):
                try:
                    self.serving(policy, name)
                except Unavailable as problem:
                    problems[name] = str(problem)
            self._reviewed = policy, problems
        return self._reviewed[1]

    def hint_names(self) -> set[str]:
        """Those of the stacks that have been in service."""
        return {hint.name for _, stack in self._built.values() for hint in stack.hints}

    def build(self, name: str, spec: StackSpec, field: str | None = None) -> Stack:
        """Raises InvalidPolicy for a plugin that is missing, or that refuses its options."""
        problems = _Problems(field or f"stacks.{name}")
        drivers: list[NamedPlugin[Any]] = []
        filters: list[NamedPlugin[Any]] = []
        weighers: list[tuple[NamedPlugin[Any], float]] = []
        with problems.at(f"driver.{spec.driver.name}"):
            drivers += self._parts("driver", spec.driver)
        for entry in spec.filters:
            with problems.at(f"filters.{entry.name}"):
                filters += self._parts("filter", entry)
        for key, weigher in spec.weighers.items():
            with problems.at(f"weighers.{key}"):
                weighers += self._weighers(key, weigher)
        if problems.found:
            raise InvalidPolicy("; ".join(problems.found))
        for kind, stand_in in _STAND_INS.items():
            if not any(isinstance(part.plugin, kind) for part in filters):
                filters.append(NamedPlugin(kind.__name__, stand_in, ()))
        return Stack(name, drivers[0], tuple(filters), tuple(weighers))

    def _with_filters(self, name: str, spec: StackSpec, filters: object) -> Stack:
        try:
            given = parse(StackSpec, {"filters": filters}, _in_the_hints)
            if any(one.options and short_name(one.name) in ISOLATING for one in given.filters):
                raise _in_the_hints("filters: only the policy can say which hosts are isolated")
            spec = spec.model_copy(update={"filters": given.filters})
            key = name, spec.model_dump_json()
            return self._improvised.fetch(key, lambda: self.build(name, spec, "request.hints"))
        except InvalidPolicy as problem:
            raise InvalidRequest(str(problem)) from None

    def _parts(self, kind: str, entry: PluginEntry) -> list[NamedPlugin[Any]]:
        """The entry's plugin, or nothing if its work is always done."""
        found = plugin_loader.find(kind, entry.name, self._plugin_modules)
        return _created(kind, found, entry.name, entry.options)

    def _weighers(self, key: str, entry: WeigherEntry) -> list[tuple[NamedPlugin[Any], float]]:
        found = plugin_loader.find("weigher", entry.plugin or key, self._plugin_modules)
        options, multiplier = dict(entry.options), entry.multiplier
        # It may be given as nova.conf names it.
        if found and issubclass(found, ColumnWeigher) and found.multiplier_key in options:
            if multiplier is not None:
                raise InvalidPolicy(f"has both multiplier and {found.multiplier_key}")
            raw = {"multiplier": options.pop(found.multiplier_key)}
            multiplier = parse(WeigherEntry, raw, InvalidPolicy).multiplier
        return [
            (part, part.plugin.default_multiplier if multiplier is None else multiplier)
            for part in _created("weigher", found, key, options)
        ]


def _created(
    kind: str, found: Any, name: str, options: Mapping[str, Any]
) -> list[NamedPlugin[Any]]:
    if found is None:
        if short_name(name) in ISOLATING:
            options_of(name, options)
        elif options:
            raise InvalidPolicy("takes no options: its work is done in every stack")
        return []
    plugin = plugin_loader.create(kind, found, options)
    return [NamedPlugin(name, plugin, plugin_loader.hints_of(plugin, name))]


def _in_the_hints(problem: str) -> InvalidRequest:
    return InvalidRequest(f"request.hints.{problem}")


class _Problems:
    """Gathers them, so that a pasted list of filters can be mended in one go."""

    def __init__(self, stack: str) -> None:
        self._stack = stack
        self.found: list[str] = []

    @contextlib.contextmanager
    def at(self, field: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as problem:
            is_plain = type(problem) in (InvalidPolicy, ValueError)
            cause = problem if is_plain else f"{type(problem).__name__}: {problem}"
            self.found.append(f"{self._stack}.{field}: {cause}")
