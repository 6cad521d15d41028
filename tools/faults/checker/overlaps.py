from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar


class Span(Protocol):
    @property
    def since(self) -> float: ...

    @property
    def until(self) -> float: ...


S = TypeVar("S", bound=Span)


def overlaps(spans: Iterable[S]) -> Iterator[list[S]]:
    """As each span begins, all that are then under way. The new one comes last."""
    current: list[S] = []
    for span in sorted(spans, key=lambda span: span.since):
        if span.until > span.since:
            current = [*(other for other in current if other.until > span.since), span]
            yield current
