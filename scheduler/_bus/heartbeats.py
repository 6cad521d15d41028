"""Tells callers who ask for it that their calls are still being worked on.

oslo.messaging starts a thread for that with every call. Here only a slow call gets one.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from oslo_log import log

from scheduler._bus.threads import Threads

LOG = log.getLogger(__name__)

_LOOK_EVERY_S = 0.25


@dataclass(slots=True, eq=False)
class _Pulse:
    beat: Callable[[], None]
    interval: float
    due: float

    def send(self) -> None:
        try:
            self.beat()
        except Exception as problem:
            LOG.debug("A call's heartbeats end, as its caller or the broker has gone: %s", problem)
        else:
            self.due = time.monotonic() + self.interval


class Heartbeats:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._pulses: set[_Pulse] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="heartbeats", daemon=True).start()

    @contextlib.contextmanager
    def beating(self, beat: Callable[[], None], interval: float) -> Iterator[None]:
        """Meanwhile, call `beat` at least every `interval` seconds, until it raises."""
        interval -= _LOOK_EVERY_S
        self._pulses.add(pulse := _Pulse(beat, interval, time.monotonic() + interval))
        try:
            yield
        finally:
            self._pulses.remove(pulse)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_LOOK_EVERY_S):
            for pulse in self._pulses.copy():
                if pulse.due <= time.monotonic():
                    pulse.due = math.inf
                    # On another thread, so that one dead connection silences no other call.
                    self._threads.start(pulse.send)
