"""Cuts one amount into whole pieces, within each provider's room and unit rules."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

from scheduler._engine.fitting.budget import OverBudget
from scheduler._engine.fitting.forest import leaves

# Subset sum takes time in proportion to its table, and about a second at this size.
_MOST_BITS = 10_000_000

#: The piece that each provider gives.
Pieces = dict[int, int]
#: The pieces that each provider could give, the preferred providers first. None is empty.
Sizes = Mapping[int, range]

#: The next provider's position, the amount that is left, and the pieces so far.
_Partial = tuple[int, int, Pieces]


def fewest(amount: int, sizes: Sizes, must: Collection[int] = ()) -> Pieces | None:
    """A split over few providers, among them all of `must`. None only if there is no split."""
    if not all(at in sizes for at in must):
        return None
    pieces = {at: sizes[at].start for at in must}
    amount -= sum(pieces.values())
    offers = list(sizes.items())
    if must:
        more = {at: range(s.step, s.stop - s.start, s.step) for at, s in offers if at in must}
        offers = [(at, s) for at, s in (more | dict(sizes) | more).items() if s]
    rest = {} if amount == 0 else _fewest(amount, offers) if amount > 0 else None
    if rest is None:
        return None
    return pieces | {at: pieces.get(at, 0) + piece for at, piece in rest.items()}


def every(
    amount: int, sizes: Sizes, twin: Callable[[int], Hashable], dead_end: Callable[[], None]
) -> Iterator[Pieces]:
    """All splits, except that providers with the same `twin` never swap their pieces."""
    first: dict[Hashable, int] = {}
    order = sorted(sizes, key=lambda at: first.setdefault(twin(at), len(first)))
    beyond = [*itertools.accumulate((sizes[at][-1] for at in reversed(order)), initial=0)][::-1]

    def branches(position: int, left: int, pieces: Pieces) -> Iterator[_Partial]:
        at, most, least = order[position], left, left - beyond[position + 1]
        if position and twin(order[position - 1]) == twin(at):
            most = min(most, pieces.get(order[position - 1], 0))
        offered = sizes[at]
        usable = range(offered.start, min(offered.stop, most + 1), offered.step)
        is_dead = True
        for piece in itertools.takewhile(least.__le__, itertools.chain(reversed(usable), [0])):
            is_dead = False
            yield position + 1, left - piece, pieces | {at: piece} if piece else pieces
        if is_dead:
            dead_end()

    start: _Partial = 0, amount, {}
    for *_, pieces in leaves(start, lambda node: branches(*node) if node[1] else None):
        yield pieces


def _fewest(amount: int, offers: list[tuple[int, range]]) -> Pieces | None:
    for at, sizes in offers:
        if amount in sizes:
            return {at: amount}
    if sum(sizes[-1] for _, sizes in offers) < amount:
        return None
    if not (best := _largest_first(amount, offers)):
        return _subset_sum(amount, offers)
    # As few pieces may also be had without going so far down the list.
    shorter = (_largest_first(amount, offers[:length]) for length in range(len(best), len(offers)))
    return next((pieces for pieces in shorter if pieces and len(pieces) <= len(best)), best)


def _largest_first(amount: int, offers: list[tuple[int, range]]) -> Pieces | None:
    """Take the largest offers that reach the amount, each for its least, and then fill them up."""
    chosen, reached = [], 0
    for at, sizes in sorted(offers, key=lambda offer: -offer[1][-1]):
        if reached < amount:
            chosen.append((at, sizes))
            reached += sizes[-1]
    pieces, left = {}, amount - sum(sizes.start for _, sizes in chosen)
    for at, sizes in chosen:
        more = min(sizes[-1] - sizes.start, max(0, left - left % sizes.step))
        pieces[at], left = sizes.start + more, left - more
    return None if left else pieces


def _subset_sum(amount: int, offers: list[tuple[int, range]]) -> Pieces | None:
    """For when step sizes or minimums leave a remainder that nobody can give."""
    unit = math.gcd(*(sizes.step for _, sizes in offers))
    if amount % unit:
        return None
    target = amount // unit
    if target * len(offers) > _MOST_BITS:
        raise OverBudget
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
    for (at, sizes), before in zip(reversed(offers), reversed(reachable), strict=True):
        rest = f"{before:b}"[::-1].ljust(target + 1, "0")
        choices = itertools.chain([0], sizes)
        if piece := next(p for p in choices if rest[(amount - p) // unit] == "1"):
            pieces[at] = piece
            amount -= piece
    return pieces
