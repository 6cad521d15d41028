"""A generated fleet, as its nodes see it. The same arguments give the same one in any process."""

from collections import Counter
from collections.abc import Iterable
from random import Random

from tools.benchmarks.shapes import Json, Shape, providers

_RACK_SIZE = 20


class Fleet:
    def __init__(self, shape: Shape, count: int) -> None:
        self.shape = shape
        self.names = [f"host{number}" for number in range(count)]
        self._changes: Counter[str] = Counter()
        self._reports: Counter[str] = Counter()
        self._chance = Random(1)

    def entry(self, name: str) -> Json:
        """The host as it is now, for a fleet file."""
        rack = int(name.removeprefix("host")) // _RACK_SIZE
        host = self.shape(Random(name), Random(f"{name} {self._changes[name]}"))
        return {"name": name, "topology": {"zone": "z1", "rack": f"rack{rack}"}, **host}

    def report(self, name: str, has_changed: bool) -> Json:
        """Its next broadcast."""
        self._changes[name] += has_changed
        self._reports[name] += 1
        boot_id = f"{Random(f'boot {name}').getrandbits(128):032x}"
        return self.entry(name) | {"boot_id": boot_id, "seq": self._reports[name]}

    def news(self, count: int) -> list[Json]:
        """Changed reports of random hosts."""
        return [self.report(name, True) for name in self._chance.choices(self.names, k=count)]


def charged(host: Json, allocations: Iterable[Json]) -> Json:
    """Adds these to what the host has in use."""
    by_path = dict(providers(host))
    for allocation in allocations:
        for path, amounts in allocation.items():
            by_path[path]["used"] = dict(Counter(by_path[path].get("used")) + Counter(amounts))
    return host
