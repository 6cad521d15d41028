"""What the section asks of each scheduler."""

import abc
import time

from tools.benchmarks.schedulers import work
from tools.benchmarks.schedulers.work import Request
from tools.benchmarks.shapes import Json

#: For the writes that trail a placement, which are part of its cost.
_TRAIL_S = 0.5


class Side(abc.ABC):
    def __init__(self, hosts: int) -> None:
        self.hosts = [work.make_host(n) for n in range(hosts)]
        self.asked: list[Request] = []

    def take_turn(self, way: str, count: int) -> Json:
        """Place so many by one of the three methods below. Each returns its spans of time."""
        before = self.cpu_seconds()
        seconds = getattr(self, way)(count)
        time.sleep(_TRAIL_S)
        cpu = {name: spent - before[name] for name, spent in self.cpu_seconds().items()}
        return {"seconds": seconds, "cpu": cpu}

    @abc.abstractmethod
    def one_by_one(self, count: int) -> list[float]:
        """A span for each request, which is sent once the one before it is placed."""

    @abc.abstractmethod
    def together(self, count: int) -> list[float]:
        """One span, in which all the callers send a request at a time."""

    @abc.abstractmethod
    def in_bulk(self, count: int) -> list[float]:
        """One span, by this scheduler's fastest way to place many."""

    @abc.abstractmethod
    def cpu_seconds(self) -> dict[str, float]:
        """So far, by process."""

    @abc.abstractmethod
    def placed(self) -> list[tuple[str, str]]:
        """The name of each request and of its host, as the scheduler has stored them."""

    def audit(self) -> None:
        work.audit(self.hosts, self.asked, self.placed())

    def new_requests(self, count: int) -> list[Request]:
        self.asked += (new := [work.make_request(len(self.asked) + n) for n in range(count)])
        return new
