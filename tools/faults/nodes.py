"""Instances as files in each host's folder, which its agent reads."""

import json
from pathlib import Path
from typing import Any

from tools.faults.recorder import Recorder

Selection = dict[str, Any]


def folder_of(run: Path, host: str) -> Path:
    return run / "nodes" / host / "instances"


def file_of(run: Path, selection: Selection) -> Path:
    return folder_of(run, selection["host"]) / f"{selection['instance_uuid']}.json"


class Nodes:
    def __init__(self, run: Path, recorder: Recorder) -> None:
        self._run, self._recorder = run, recorder

    def start(self, selection: Selection) -> None:
        file = file_of(self._run, selection)
        draft = file.with_name(f".{file.name}")
        draft.write_text(json.dumps(selection["allocations"]))
        draft.rename(file)
        self._recorder.note("started", claim_id=selection["claim_id"])

    def stop(self, selection: Selection) -> None:
        file_of(self._run, selection).unlink(missing_ok=True)  # if it was started twice
        self._recorder.note("stopped", claim_id=selection["claim_id"])
