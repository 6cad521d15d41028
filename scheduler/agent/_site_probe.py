"""The public base of a site's probes. All that it has is promised to later releases."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class NodeView:
    name: str
    #: The `[agent]` options, as attributes.
    options: Any


class Probe(abc.ABC):
    """Looks at one part of the machine, on a thread of its own."""

    #: Whether a look costs so little that it may be taken every second.
    is_cheap: ClassVar[bool] = False
    node: NodeView

    def __init__(self, node: NodeView) -> None:
        self.node = node

    @abc.abstractmethod
    def look(self) -> Mapping[str, Any]:
        """A fragment of a report. If it cannot tell, it raises."""
