"""Times at which things fall due, as a heap."""

from collections.abc import Sequence


def ringing(alarms: Sequence[tuple[float, str]], now: float) -> set[str]:
    """The ids that are due. They stay until seen to, so the heap is walked from its root down."""
    due, places = set(), [0]
    for at in places:
        if at < len(alarms) and alarms[at][0] <= now:
            due.add(alarms[at][1])
            places += [2 * at + 1, 2 * at + 2]
    return due
