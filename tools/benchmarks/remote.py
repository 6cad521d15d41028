"""An object in a process of its own, perhaps of another environment, called with lines of JSON."""

import functools
import json
import logging
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[2]


class Remote:
    def __init__(
        self,
        factory: str,
        *arguments: Any,
        python: str | Path = sys.executable,
        prefix: Sequence[str] = (),
    ) -> None:
        """Returns before the object is built, so that several start at once.

        `prefix` is a command that becomes the one after it, as `unshare` does.
        """
        self._factory = factory
        self._process = subprocess.Popen(
            [*prefix, python, "-m", __name__, f"{__package__}.{factory}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )
        self.pid = self._process.pid
        self._send(arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def begin(self, method: str, *arguments: Any) -> None:
        self._send([method, *arguments])

    def answer(self) -> Any:
        """That of the oldest call begun."""
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise ChildProcessError(f"{self._factory} exited with {self._process.wait()}")

    def _call(self, method: str, *arguments: Any) -> Any:
        self.begin(method, *arguments)
        return self.answer()

    def _send(self, message: object) -> None:
        print(json.dumps(message), file=self._process.stdin, flush=True)


def log_only_errors() -> None:
    logging.basicConfig(level=logging.ERROR)
    # It complains of each broker that has been stopped. A call that fails says why by itself.
    logging.getLogger("oslo.messaging").setLevel(logging.CRITICAL)


def _serve(factory: str) -> None:
    log_only_errors()
    answers, sys.stdout = sys.stdout, sys.stderr
    # Read first: a large message would block its sender for as long as the imports take.
    arguments = json.loads(sys.stdin.readline())
    served = pkgutil.resolve_name(factory)(*arguments)
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(served, method)(*arguments)), file=answers, flush=True)
    os._exit(0)  # the parent has gone, and servers' threads would keep this alive


if __name__ == "__main__":
    _serve(sys.argv[1])
