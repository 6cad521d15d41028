"""The operator's own commands, each of which prints a fragment of a report as JSON."""

import hashlib
import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from scheduler._model.input.documents import load_json
from scheduler.agent._probe_api import BaseProbe, Node, ProbeError
from scheduler.agent._subprocess import output_of
from scheduler.errors import InvalidConfig


class ScriptProbe(BaseProbe):
    reports_on_others = True

    def __init__(self, node: Node, command: list[str], label: str) -> None:
        super().__init__(node)
        self._command, self.label = command, label
        self.identity = hashlib.sha256(json.dumps(command).encode()).hexdigest()[:16]

    @classmethod
    def configured(cls, node: Node) -> Sequence[Self]:
        probes = []
        times: Counter[str] = Counter()
        for line in filter(str.strip, node.options.script):
            try:
                command = shlex.split(line)
            except ValueError as problem:
                raise InvalidConfig(f"[agent] script: {problem}") from None
            # The label is broadcast, and the arguments may hold a secret.
            program = Path(command[0]).name[:60]
            times[program] += 1
            label = program if times[program] == 1 else f"{program} {times[program]}"
            probes.append(cls(node, command, label))
        return probes

    def look(self) -> Mapping[str, Any]:
        try:
            fragment = load_json(output_of(self._command, self.node.options.probe_timeout))
        except ValueError as problem:
            raise ProbeError(f"its output is not JSON: {problem}") from None
        if not isinstance(fragment, dict):
            raise ProbeError("its output is not a JSON object")
        return fragment
