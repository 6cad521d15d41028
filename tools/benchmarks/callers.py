"""Conductors, each a process that makes one call after another."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from scheduler import Client, errors
from tools.benchmarks import asks, floors
from tools.benchmarks.bench import Bench, check
from tools.benchmarks.results import Figure
from tools.benchmarks.shapes import Json


class Caller:
    """The far side of `Callers`."""

    def __init__(self, stream: str, options: Json, seed: int) -> None:
        self._requests = getattr(asks, stream)(**options, seed=seed)
        self._clients = functools.cache(Client)
        self._plain_clients = functools.cache(floors.no_op_client)

    def select(self, url: str, seconds: float, more: Json) -> Json:
        client = self._clients(url)

        def claim_id() -> str:
            answer = client.select_destinations(next(self._requests) | more)
            return answer["selections"][0]["claim_id"]

        return _repeat(claim_id, seconds)

    def no_op(self, url: str, seconds: float) -> Json:
        return _repeat(functools.partial(self._plain_clients(url).call, {}, "no_op"), seconds)


def _repeat(call: Callable[[], Any], seconds: float) -> Json:
    answers, failures, times = [], [], [time.perf_counter()]
    while len(times) == 1 or times[-1] - times[0] < seconds:
        try:
            answers.append(call())
        except errors.SchedulerError as failure:
            failures.append(repr(failure))
        times.append(time.perf_counter())
    return {"answers": answers, "failures": failures, "times": times}


@dataclass
class Tally:
    #: Of each call.
    seconds: list[float] = field(default_factory=list)
    #: Of each round, from the first call's start to the last one's end.
    spans: list[float] = field(default_factory=list)

    @property
    def rate(self) -> Figure:
        return Figure(len(self.seconds) / sum(self.spans), "rate", len(self.seconds))


class Callers:
    def __init__(self, bench: Bench, count: int, stream: str, **options: Any) -> None:
        """Each draws its requests from that stream of `asks`."""
        self._all = [bench.helper("callers:Caller", stream, options, n + 1) for n in range(count)]
        self._calling = self._all

    def begin(self, *call: Any, only: int | None = None) -> None:
        self._calling = self._all[:only]
        for caller in self._calling:
            caller.begin(*call)

    def finish(self, tally: Tally) -> list[Any]:
        """Wait for the round to end, and return its answers. No call may have failed."""
        rounds = [caller.answer() for caller in self._calling]
        failures = [failure for one in rounds for failure in one["failures"]]
        check(not failures, f"{len(failures)} calls failed: {failures[:1]}")
        times = [one["times"] for one in rounds]
        tally.seconds += [end - start for some in times for start, end in itertools.pairwise(some)]
        tally.spans.append(max(map(max, times)) - min(map(min, times)))
        return [answer for one in rounds for answer in one["answers"]]
