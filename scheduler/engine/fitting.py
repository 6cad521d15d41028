"""Fits an instance's amounts into a host's tree: on few providers, and close together."""

from collections.abc import Collection, Iterable

from scheduler.engine.host import Host
from scheduler.engine.splitting import Pieces, split
from scheduler.engine.stock import Stock
from scheduler.model.amounts import Allocations, Amounts


def misfit(host: Host, demand: Amounts) -> str | None:
    """A resource class that the host cannot give in the amount wanted, if there is one."""
    for resource_class, amount in demand.items():
        if split(amount, host.stocks_in(resource_class)) is None:
            return resource_class
    return None


def allocate(host: Host, demand: Amounts, held: Collection[str]) -> Allocations:
    """The best way to fit `demand`, on a host with no misfit.

    An instance that is resized in place stays on the providers `held`, as far as they will do.
    """
    stocks = {name: [stock for stock in host.stocks_in(name) if stock.free] for name in demand}
    if all(len(some) == 1 for some in stocks.values()):
        return by_path({some[0]: demand[name] for name, some in stocks.items()})
    for name, amount in demand.items() if held else ():
        own = [stock for stock in stocks[name] if stock.path in held]
        if split(amount, own):
            stocks[name] = own
    ways = [_around(anchor, demand, stocks) for anchor in _anchors(stocks.values())]
    return by_path(min(ways, key=_cost) if len(ways) > 1 else ways[0])


def by_path(pieces: Pieces) -> Allocations:
    allocations: Allocations = {}
    for stock, piece in pieces.items():
        allocations.setdefault(stock.path, {})[stock.resource_class] = piece
    return allocations


def _anchors(stocks: Iterable[list[Stock]]) -> Iterable[str]:
    """The providers to gather around. Of siblings that look alike, one stands for all."""
    looks: dict[str, list[object]] = {}
    for of_one_class in stocks:
        for stock in of_one_class:
            looks.setdefault(stock.path, []).append((stock.resource_class, stock.free))
    parents = {above for path in looks for above in _lineage(path)[1:]}
    distinct: dict[object, str] = {}
    for path, look in looks.items():
        distinct.setdefault(path if path in parents else (path.rpartition("/")[0], *look), path)
    return distinct.values()


def _around(anchor: str, demand: Amounts, stocks: dict[str, list[Stock]]) -> Pieces:
    """Take each class from the fewest providers, searching outwards from `anchor`."""
    pieces: Pieces = {}
    for resource_class, amount in demand.items():
        near: list[Stock] = []
        ways = []
        for subtree in _lineage(anchor):
            ring = [s for s in stocks[resource_class] if s not in near and _is_in(s.path, subtree)]
            # The fullest first, to leave the larger gaps for larger instances.
            near += sorted(ring, key=lambda stock: (stock.path != anchor, stock.free))
            if ring and (way := split(amount, near)):
                ways.append(way)
        fewest = min(ways, key=len)
        pieces |= fewest
    return pieces


def _cost(pieces: Pieces) -> tuple[int, int, float]:
    """The providers used, the size of the subtree that joins them, and the room left on them."""
    lineages = [set(_lineage(path)) for path in {stock.path for stock in pieces}]
    joining = set.union(*lineages) - set.intersection(*lineages)
    left = sum((stock.free - piece) / stock.capacity for stock, piece in pieces.items())
    return len(lineages), len(joining), left


def _lineage(path: str) -> list[str]:
    """A path and those above it, from the bottom up."""
    lineage = [path]
    while "/" in lineage[-1]:
        lineage.append(lineage[-1].rpartition("/")[0])
    return lineage


def _is_in(path: str, subtree: str) -> bool:
    return path == subtree or path.startswith(f"{subtree}/")
