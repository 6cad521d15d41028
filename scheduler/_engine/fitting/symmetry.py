"""Tells which subtrees are interchangeable, so that one is searched and stands for all."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from scheduler._engine.fitting.forest import Forest, Providers
from scheduler._engine.fitting.walking import leaves

#: Sets of like siblings that are still to be laid, and the siblings that they may be laid on.
_Task = tuple[tuple[list[int], ...], list[int]]
_Progress = tuple[tuple[_Task, ...], tuple[tuple[int, int], ...]]


class Shapes:
    """Numbers subtrees. Two get one number if only the order of siblings tells them apart."""

    def __init__(self, forest: Forest, looks: Iterable[Hashable]) -> None:
        self._forest = forest
        self._numbers: dict[Hashable, int] = {}
        self._looks = list(map(self._number, looks))

    def of(self, columns: Iterable[Iterable[int]] = ()) -> list[int]:
        """The shape below each provider, when each also has its value in every column."""
        looks = list(zip(self._looks, *columns, strict=True))
        shapes = [0] * len(looks)
        for at in reversed(range(len(looks))):
            below = sorted(map(shapes.__getitem__, self._forest.children[at]))
            shapes[at] = self._number((looks[at], *below))
        return shapes

    def roles(self, shapes: Sequence[int]) -> list[int]:
        """Equal for two providers if swapping interchangeable subtrees turns one into the other."""
        roles: list[int] = []
        for parent, shape in zip(self._forest.parents, shapes, strict=True):
            roles.append(self._number(("role", parent is not None and roles[parent], shape)))
        return roles

    def images(self, shapes: Sequence[int], used: Providers) -> Iterator[dict[int, int]]:
        """Each distinct way to lay the `used` providers on ones that were alike before any use."""
        forest, blank = self._forest, self.of()

        def task(sources: list[int], targets: list[int]) -> tuple[_Task, ...]:
            alike: dict[int, list[int]] = defaultdict(list)
            for at in sorted(sources):
                if forest.under[at] & used:
                    alike[shapes[at]].append(at)
            return ((tuple(alike.values()), sorted(targets)),) if alike else ()

        def lay(tasks: tuple[_Task, ...], laid: tuple[tuple[int, int], ...]) -> Iterator[_Progress]:
            ((sources, *others), targets), *later = tasks
            fitting = [at for at in targets if blank[at] == blank[sources[0]]]
            for chosen in itertools.combinations(fitting, len(sources)):
                pairs = tuple(zip(sources, chosen, strict=True))
                below = [t for a, b in pairs for t in task(forest.children[a], forest.children[b])]
                rest = [(tuple(others), [at for at in targets if at not in chosen])] * bool(others)
                yield (*later, *rest, *below), laid + pairs

        start: _Progress = task(forest.roots, forest.roots), ()
        for _, laid in leaves(start, lambda progress: lay(*progress) if progress[0] else None):
            yield dict(laid)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)
