"""The order of a search: the tightest choices first, and those that belong together in a row."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from scheduler._engine.fitting import state as notes
from scheduler._engine.fitting.forest import Providers, members, union
from scheduler._engine.fitting.puzzle import Puzzle
from scheduler._engine.fitting.state import Key
from scheduler._model.needs import Spread, Subtree


class Pin(NamedTuple):
    """A provider to choose before these needs are served: for a cover, or as a subtree's top."""

    needs: tuple[int, ...]
    #: Each provider that might do, and the subtree that it would give.
    reaches: dict[int, Providers]
    subtree: Subtree | None = None
    #: What must be left in that subtree.
    demand: tuple[tuple[str, int], ...] = ()


def steps_of(puzzle: Puzzle) -> list[Pin | int]:
    """Pins, and the numbers of needs to serve."""
    each, subtrees = puzzle.needs.each, puzzle.needs.subtrees
    pins = []
    for subtree in subtrees:
        block = puzzle.block_of_subtree(subtree)
        tops = {top: block.reaches[top] for top in puzzle.copies(block)}
        demand = tuple(puzzle.demand(block).items())
        pins.append(Pin(subtree.inside + subtree.outside, tops, subtree, demand))
    for needs, having in puzzle.covers:
        able = having & union(puzzle.allowed[need] for need in needs)
        pins.append(Pin(needs, dict.fromkeys(members(able), 0)))
    pins_before: dict[int, list[int]] = defaultdict(list)
    for number, pin in enumerate(pins):
        for need in pin.needs:
            pins_before[need].append(number)

    def tightness(need: int) -> tuple[bool, int, int]:
        size = sum(amount for _, amount in each[need].amounts)
        return each[need].spread is not Spread.ONE_PROVIDER, puzzle.allowed[need].bit_count(), -size

    def turn(row: list[int]) -> tuple[object, ...]:
        first = each[row[0]]
        if first.spread is Spread.ONE_PROVIDER or first.apart or row[0] in tied:
            return 0, first.owner, *tightness(row[0])[1:]
        # What may be split freely fills the gaps, class by class, with the fewest splits first.
        name = first.amounts[0][0]
        return 1, puzzle.needs.totals[name], name, first.owner, *tightness(row[0])[1:]

    tied = {need for subtree in subtrees for need in subtree.inside}
    rows = [sorted(subtree.inside, key=tightness) for subtree in subtrees]
    rows += [[need] for need in range(len(each)) if need not in tied]
    rows.sort(key=turn)
    steps: list[Pin | int] = []
    pinned: set[int] = set()
    for need in dict.fromkeys(need for row in rows for need in row):
        steps += [pins[number] for number in pins_before.get(need, ()) if number not in pinned]
        pinned.update(pins_before.get(need, ()))
        steps.append(need)
    return steps


def contested(puzzle: Puzzle, order: Sequence[int]) -> set[int]:
    """The needs whose split can matter to later ones. For the rest, one split will do."""
    found = set()
    wanted_later: dict[Hashable, Providers] = defaultdict(int)
    for index in reversed(order):
        need, allowed = puzzle.needs.each[index], puzzle.allowed[index]
        stakes: list[Hashable] = [name for name, _ in need.amounts]
        stakes += [(need.owner, need.apart)] if need.apart else []
        if need.is_slice or any(allowed & wanted_later[stake] for stake in stakes):
            found.add(index)
        for stake in stakes:
            wanted_later[stake] |= allowed
    return found


def kept_notes(puzzle: Puzzle, order: Sequence[int]) -> dict[Key, int]:
    """The notes that are worth keeping, each with the last need that it matters to."""
    ruled = frozenset[str]().union(*(tree.layout.ruled_classes for tree in puzzle.forest.trees))
    last: dict[Key, int] = {}
    for index in order:
        need = puzzle.needs.each[index]
        keys = [notes.allowed(index), notes.must(index), *notes.sets_of(need)]
        for name, _ in need.amounts:
            keys += notes.sums_of(need, name) if name in ruled else [notes.taken(name)]
        last |= dict.fromkeys(keys, index)
    return last
