"""What the two peers share: a request is stored first, and its placement is told on a stream."""

import abc
import contextlib
import http.client
import json
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.benchmarks.bench import CheckFailed, check
from tools.benchmarks.schedulers.programs import PATIENCE_S, Programs
from tools.benchmarks.schedulers.side import Side
from tools.benchmarks.schedulers.work import CALLERS, Request
from tools.benchmarks.shapes import Json

JSON = "application/json"


class Api(threading.local):
    """Each thread keeps one connection for what it posts."""

    def __init__(self, connect: Callable[[], http.client.HTTPConnection], **headers: str) -> None:
        self._connect, self._headers = connect, headers | {"Content-Type": JSON}
        self._kept: http.client.HTTPConnection | None = None

    def open(self, path: str, accept: str = JSON) -> http.client.HTTPResponse:
        """On a connection of its own, which ends with the response."""
        return self._send(self._connect(), path, None, accept)

    def get(self, path: str) -> bytes:
        with self.open(path) as response:
            return response.read()

    def post(self, path: str, body: Json, accept: str = JSON) -> bytes:
        self._kept = self._kept or self._connect()
        return self._send(self._kept, path, json.dumps(body).encode(), accept).read()

    def _send(
        self, connection: http.client.HTTPConnection, path: str, body: bytes | None, accept: str
    ) -> http.client.HTTPResponse:
        connection.request(
            "POST" if body else "GET", path, body, self._headers | {"Accept": accept}
        )
        response = connection.getresponse()
        if response.status >= 300:
            raise CheckFailed(f"{path}: {response.status} {response.read()[:500]!r}")
        return response


class Peer(Side):
    """It lives in a process of its own, inside the namespace. Its callers are threads there."""

    def __init__(self, hosts: int, paths: dict[str, str], folder: str) -> None:
        super().__init__(hosts)
        self.programs = Programs(paths, Path(folder))
        self.callers = ThreadPoolExecutor(CALLERS)
        #: When each placement was first heard of.
        self._times: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=[self.start()], daemon=True)
        self._reader.start()

    @abc.abstractmethod
    def start(self) -> Iterator[str]:
        """Start the programs and give them the fleet. Returns an id for each placement to come."""

    @abc.abstractmethod
    def submit(self, request: Request) -> None: ...

    @abc.abstractmethod
    def version(self) -> str: ...

    def one_by_one(self, count: int) -> list[float]:
        seconds = []
        for request in self.new_requests(count):
            began = time.monotonic()
            self.submit(request)
            seconds.append(self.wait_for(1)[0] - began)
        return seconds

    def together(self, count: int) -> list[float]:
        requests, began = self.new_requests(count), time.monotonic()
        list(self.callers.map(self.submit, requests))
        return [self.wait_for(count)[-1] - began]

    def cpu_seconds(self) -> dict[str, float]:
        return self.programs.cpu_seconds() | {"callers": time.process_time()}

    def wait_for(self, count: int) -> list[float]:
        """The times of the next so many placements."""
        times: list[float] = []
        heard = time.monotonic()
        while len(times) < count:
            try:
                times.append(heard := self._times.get(timeout=1))
            except queue.Empty:
                self.programs.check_alive()
                check(self._reader.is_alive(), "the stream of placements has ended")
                is_stuck = time.monotonic() - heard > PATIENCE_S
                check(not is_stuck, f"only {len(times)} of {count} were placed")
        return times

    def _read(self, ids: Iterator[str]) -> None:
        seen = set()
        with contextlib.suppress(OSError, http.client.HTTPException):  # the server has stopped
            for one in ids:
                if one not in seen:
                    seen.add(one)
                    self._times.put(time.monotonic())
