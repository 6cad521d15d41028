"""What the conductors and the operator wrote down, on the one true clock."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from .calls import Call, Try
from .holdings import Stock, holdings_of

Entry = dict[str, Any]


class History:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.notes: defaultdict[str, list[Entry]] = defaultdict(list)
        calls: dict[str, Call] = {}
        self.start = self.end = 0.0
        for entry in sorted(entries, key=lambda entry: entry["at"]):
            self.start, self.end = self.start or entry["at"], entry["at"]
            if entry["kind"] == "sent":
                new = Call(entry["who"], entry["method"], entry["arguments"])
                calls.setdefault(entry["key"], new).tries.append(Try(entry["at"]))
            elif entry["kind"] == "ended":
                call = calls[entry["key"]]
                outcome = entry["at"], entry.get("error"), entry.get("message", "")
                call.tries[-1], call.result = (
                    Try(call.tries[-1].sent, *outcome),
                    entry.get("result"),
                )
            else:
                self.notes[entry["kind"]].append(entry)
        self.calls = list(calls.values())
        #: Each lasted from `since` until `at`.
        self.faults = self.notes["fault"]
        self.setting = self.notes["setting"][0] if self.calls else {"claim_timeout": 0}
        self.holdings = holdings_of(self.calls, self.setting["claim_timeout"])

    @classmethod
    def read(cls, folder: Path) -> Self:
        # What follows the last newline is empty, or was cut off with its writer.
        texts = (file.read_text().split("\n")[:-1] for file in folder.glob("*.history"))
        return cls(json.loads(line) for lines in texts for line in lines)

    def answered(self, method: str) -> list[Call]:
        return [call for call in self.calls if call.method == method and call.has_succeeded]

    def capacity(self, stock: Stock) -> int:
        path, name = stock
        return self.setting["capacities"].get(path, {}).get(name, 0) * 1000

    def faults_between(self, since: float, until: float) -> list[Entry]:
        return [fault for fault in self.faults if fault["since"] <= until and fault["at"] >= since]

    def when(self, moment: float) -> str:
        return f"at {moment - self.start:.2f} s"
