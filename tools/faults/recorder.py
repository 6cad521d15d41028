"""Makes calls as a careful conductor does, and writes down each one and what came of it."""

import json
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from scheduler import Client, errors

_PAUSE_S = 0.2


class Recorder:
    def __init__(self, folder: Path, who: str, client: Client) -> None:
        self._file = (folder / f"{who}.history").open("a", buffering=1)
        self._lock = threading.Lock()
        self._who, self._client = who, client

    def note(self, kind: str, **details: Any) -> None:
        line = json.dumps({"kind": kind, "who": self._who, "at": time.time(), **details})
        with self._lock:
            self._file.write(line + "\n")

    def call(self, method: str, **arguments: Any) -> Any:
        """Repeat a call until it has an answer. If that is an error, return None."""
        key = uuid.uuid4().hex
        while True:
            self.note("sent", key=key, method=method, arguments=arguments)
            try:
                result = getattr(self._client, method)(**arguments)
            except Exception as problem:
                self.note("ended", key=key, error=type(problem).__name__, message=str(problem))
                if not isinstance(problem, errors.Unavailable):
                    return None
                time.sleep(_PAUSE_S)
            else:
                self.note("ended", key=key, result=result)
                return result
