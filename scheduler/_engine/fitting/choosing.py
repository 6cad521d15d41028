"""Of the ways to fit, finds one on few providers that lie close together."""

import contextlib
import itertools
from collections.abc import Iterable

from scheduler._engine.fitting.budget import OverBudget
from scheduler._engine.fitting.forest import Providers, members, set_of, union
from scheduler._engine.fitting.puzzle import Puzzle
from scheduler._engine.fitting.search import Preference, TreeSearch, Way

# Each place that is tried costs a pass over the forest. A real host has all of its own tried.
_MOST_VISITS = 10_000


def straight_way(search: TreeSearch) -> Way | None:
    """The way around the first place, if it takes no turning back. `best_way` will want it too."""
    puzzle = search.puzzle
    with contextlib.suppress(OverBudget):
        search.budget.begin_without_turning_back(puzzle.forest.size, len(puzzle.needs.each))
        return search.first(_around(puzzle, next(iter(_anchors(puzzle))), 0))
    return None


def best_way(search: TreeSearch, known: Way, favoured: Providers) -> Way:
    """The cheapest of the ways that gather around each place. `known` is any way at all."""
    puzzle = search.puzzle
    ways = []
    for anchor in itertools.islice(_anchors(puzzle), 1 + _MOST_VISITS // puzzle.forest.size):
        with contextlib.suppress(OverBudget):
            search.budget.begin(puzzle.forest.size, len(puzzle.needs.each), is_optional=True)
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
    """Favoured; then in the host's tree; then with the traits; then near the anchor."""
    forest, wanted = puzzle.forest, _with_the_traits(puzzle)
    lineage = list(forest.lineage(anchor))
    distances = [len(lineage) + 1] * forest.size
    for distance, above in reversed(list(enumerate(lineage, 1))):
        for at in members(forest.under[above]):
            distances[at] = distance
    distances[anchor] = 0
    ranks = [
        (not favoured >> at & 1, forest.tree_of[at], not wanted >> at & 1, distance)
        for at, distance in enumerate(distances)
    ]
    return Preference(tuple(ranks), favoured or wanted)


def _with_the_traits(puzzle: Puzzle) -> Providers:
    """One provider is enough for a required trait, but whoever asks would rather have it on all."""
    return union(having for _, having in puzzle.covers)


def _cost(puzzle: Puzzle, way: Way, favoured: Providers) -> tuple[int, int, int, int, float]:
    """Favoured providers missed; providers used; the subtree that joins them; the room left."""
    forest, wanted = puzzle.forest, _with_the_traits(puzzle)
    used = {taking.provider for taking in way}
    taking_part = set_of(used)
    # Those above some of them, and not above all.
    joining = sum(under & taking_part not in (0, taking_part) for under in forest.under)
    stocks = {(taking.provider, taking.resource_class) for taking in way}
    return (
        sum(not favoured >> at & 1 for at in used) if favoured else 0,
        sum(not wanted >> at & 1 for at in used) if wanted else 0,
        len(used),
        joining,
        sum(forest.offers[at][name].free / forest.free(name) for at, name in stocks),
    )
