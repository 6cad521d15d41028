"""Takes one amount from as few providers as their free room and unit rules allow."""

import itertools
import math
from collections.abc import Sequence

from scheduler.engine.stock import Stock
from scheduler.model.amounts import ONE, thousandths

Pieces = dict[Stock, int]


def split(amount: int, stocks: Sequence[Stock]) -> Pieces | None:
    """The piece that each stock gives, or None if there is no way. Earlier stocks are preferred."""
    share = amount < ONE
    sizes = {}
    for stock in stocks:
        sizes[stock] = _sizes(stock, share)
        if amount in sizes[stock]:
            return {stock: amount}
    if share:
        return None

    offers = [(stock, sizes[stock]) for stock in stocks if sizes[stock]]
    offers.sort(key=lambda offer: (-offer[1][-1], -offer[0].free))
    if sum(offered[-1] for _, offered in offers) < amount:
        return None
    return _largest_first(amount, offers) or _search(amount, offers)


def _sizes(stock: Stock, share: bool) -> range:
    """Every piece that a stock can give now: shares, or else whole numbers."""
    inventory = stock.inventory
    if inventory.step_size == 1 and not (inventory.min_unit or inventory.max_unit):
        return range(ONE, stock.free + 1, ONE)
    step = thousandths(inventory.step_size)
    if not share:
        step = max(step, ONE)
    least = math.ceil(thousandths(inventory.min_unit or 0) / step) * step
    most = min(stock.free, thousandths(inventory.max_unit)) if inventory.max_unit else stock.free
    return range(max(least, step), most + 1, step)


def _largest_first(amount: int, offers: list[tuple[Stock, range]]) -> Pieces | None:
    pieces = {}
    for stock, sizes in offers:
        piece = min(sizes[-1], amount - amount % sizes.step)
        if piece in sizes:
            pieces[stock] = piece
            amount -= piece
    return None if amount else pieces


def _search(amount: int, offers: list[tuple[Stock, range]]) -> Pieces | None:
    """Subset sum, for when step sizes or minimums leave a remainder that nobody can give."""
    unit = math.gcd(*(sizes.step for _, sizes in offers))
    if amount % unit:
        return None
    target = amount // unit
    # Bit n of reachable[i] is set if the first i offers can make up n units.
    reachable = [1]
    for _, sizes in offers:
        usable = range(sizes.start, min(sizes.stop, amount + 1), sizes.step)
        sums, covered = (reachable[-1] << usable.start // unit if usable else 0), 1
        while covered < len(usable):
            more = min(covered, len(usable) - covered)
            sums |= sums << more * usable.step // unit
            covered += more
        reachable.append((reachable[-1] | sums) & ((2 << target) - 1))
    if not reachable.pop() >> target:
        return None

    pieces = {}
    for (stock, sizes), before in zip(reversed(offers), reversed(reachable), strict=True):
        rest = f"{before:b}"[::-1].ljust(target + 1, "0")
        choices = itertools.chain([0], sizes)
        if piece := next(p for p in choices if rest[(amount - p) // unit] == "1"):
            pieces[stock] = piece
            amount -= piece
    return pieces
