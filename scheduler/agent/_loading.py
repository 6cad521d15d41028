"""Finds the configured probes by their entry points."""

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scheduler._model.input.parsing import suggest
from scheduler.agent._probe import BaseProbe, Node
from scheduler.agent._site_probe import NodeView, Probe
from scheduler.errors import InvalidConfig


class _Adapter(BaseProbe):
    """A site's probe is wrapped, so that no name of its own can clash with one of the agent's."""

    may_hold_back = True

    def __init__(self, node: Node, kind: type[Probe]) -> None:
        super().__init__(node)
        self._theirs = kind(NodeView(node.name, node.options))
        self.is_cheap = self._theirs.is_cheap

    def look(self) -> Mapping[str, Any]:
        return self._theirs.look()


def load_probes(node: Node) -> Iterator[tuple[str, BaseProbe]]:
    """Each with its kind, in the order of `[agent] probes`."""
    installed = importlib.metadata.entry_points(group="scheduler.probes")
    for kind in dict.fromkeys(node.options.probes):
        if kind not in installed.names:
            hint = suggest(kind, installed.names)
            raise InvalidConfig(f"[agent] probes: no probe {kind!r} is installed{hint}")
        try:
            probes = _created(installed[kind].load(), node)
        except InvalidConfig:
            raise
        except Exception as problem:
            raise InvalidConfig(f"[agent] probes: {kind}: {problem}") from None
        for probe in probes:
            yield kind, probe


def _created(plugin: object, node: Node) -> Sequence[BaseProbe]:
    if not (isinstance(plugin, type) and issubclass(plugin, Probe | BaseProbe)):
        raise TypeError("is not a subclass of Probe")
    return [_Adapter(node, plugin)] if issubclass(plugin, Probe) else plugin.configured(node)
