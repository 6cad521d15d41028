"""The instances that have an entry in a directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from scheduler._model.input.documents import load_json
from scheduler.agent._probe import BaseProbe, Node, ProbeError


class DirectoryProbe(BaseProbe):
    is_cheap = True
    lists_instances = True

    @classmethod
    def configured(cls, node: Node) -> Sequence[Self]:
        return [cls(node)] if node.options.instances_dir else []

    def look(self) -> Mapping[str, Any]:
        return {
            "instances": {
                entry.name.removesuffix(".json"): _allocations(entry)
                for entry in sorted(Path(self.node.options.instances_dir).iterdir())
                if not entry.name.startswith((".", "_", "lost+found"))
            }
        }


def _allocations(entry: Path) -> object:
    file = entry / "allocations.json" if entry.is_dir() else entry
    try:
        return load_json(file.read_bytes() or "{}") if file.suffix == ".json" else {}
    except FileNotFoundError:
        return {}
    except ValueError as problem:
        raise ProbeError(f"{file} is not JSON: {problem}") from None
