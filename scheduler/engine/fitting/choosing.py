"""Of the ways to fit, finds one on few providers that lie close together."""

import contextlib
import itertools
from collections.abc import Iterable

from scheduler.engine.fitting.budget import OverBudget
from scheduler.engine.fitting.forest import Providers, members, union
from scheduler.engine.fitting.puzzle import Puzzle
from scheduler.engine.fitting.search import Preference, TreeSearch, Way

# Each place that is tried costs a pass over the forest. A real host has all of its own tried.
_MOST_VISITS = 10_000


def best_way(search: TreeSearch, known: Way, favoured: Providers) -> Way:
    """The cheapest of the ways that gather around each place. `known` is any way at all."""
    puzzle = search.puzzle
    ways = []
    for anchor in itertools.islice(_anchors(puzzle), 1 + _MOST_VISITS // puzzle.forest.size):
        with contextlib.suppress(OverBudget):
            ways.append(search.first(_around(puzzle, anchor, favoured)) or known)
    return (
        min(ways, key=lambda way: _cost(puzzle, way, favoured)) if ways[1:] else [*ways, known][0]
    )


def _anchors(puzzle: Puzzle) -> Iterable[int]:
    """The providers to gather around. A parent stands for its devices, of one class each."""
    forest, totals = puzzle.forest, puzzle.needs.totals
    anchors: dict[int, None] = {}
    for at in members(union(puzzle.allowed) & forest.under[0]):
        parent = forest.parents[at]
        is_device = not forest.children[at] and len(forest.offers[at].keys() & totals) == 1
        anchors[parent if is_device and parent is not None else at] = None
    return anchors or [0]


def _around(puzzle: Puzzle, anchor: int, favoured: Providers) -> Preference:
    forest = puzzle.forest
    rings = [forest.under[at] for at in forest.lineage(anchor)]
    wanted = _with_the_traits(puzzle)
    ranks = [
        (
            not favoured >> at & 1,
            forest.tree_of[at],
            not wanted >> at & 1,
            sum(not ring >> at & 1 for ring in rings),
            at != anchor,
        )
        for at in range(forest.size)
    ]
    return Preference(ranks, favoured or wanted)


def _with_the_traits(puzzle: Puzzle) -> Providers:
    """One provider is enough for a required trait, but whoever asks would rather have it on all."""
    return union(having for _, having in puzzle.covers)


def _cost(puzzle: Puzzle, way: Way, favoured: Providers) -> tuple[int, int, int, int, float]:
    """Favoured providers missed; providers used; the subtree that joins them; the room left."""
    forest, wanted = puzzle.forest, _with_the_traits(puzzle)
    used = {taking.provider for taking in way}
    lineages = [set(forest.lineage(at)) for at in used]
    joining = set.union(*lineages) - set.intersection(*lineages) if used else set()
    stocks = {(taking.provider, taking.resource_class) for taking in way}
    return (
        sum(not favoured >> at & 1 for at in used) if favoured else 0,
        sum(not wanted >> at & 1 for at in used) if wanted else 0,
        len(used),
        len(joining),
        sum(forest.offers[at][name].free / forest.free(name) for at, name in stocks),
    )
