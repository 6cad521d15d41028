"""Checks that both sides of a comparison chose equally well."""

import math
from collections.abc import Collection, Mapping

from tools.benchmarks.bench import check
from tools.benchmarks.shapes import Json

Scores = Mapping[str, float]

_ROUNDING = 1e-9


def same_scores(ours: Scores, theirs: Scores) -> None:
    check(theirs, "the peer passes no host")
    only_one = sorted(ours.keys() ^ theirs.keys())
    check(not only_one, f"only one side passes {', '.join(only_one[:5])}")
    for host, score in ours.items():
        is_close = math.isclose(score, theirs[host], abs_tol=_ROUNDING)
        check(is_close, f"{host} scores {score} here, and {theirs[host]} with the peer")


def as_good_as_any(host: str, scores: Scores) -> None:
    """By the peer's own scores, of our host and of those that it could have chosen."""
    check(host in scores, f"the peer does not pass {host}")
    best = max(scores, key=scores.__getitem__)
    check(
        scores[host] >= scores[best] - _ROUNDING,
        f"we chose {host}, which scores {scores[host]}, and {best} scores {scores[best]}",
    )


def among(allocations: Json, candidates: Collection[Json]) -> None:
    check(allocations in candidates, f"none of {len(candidates)} candidates is {allocations}")
