"""The time by the database's clock, so that all workers agree on it whatever their own say.

A worker that ran ahead would expire claims and end leases that others still count on.
"""

import time

import sqlalchemy as sa

_MARIADB = "@@timestamp"  # NOW() is a local time, and one hour of those comes twice a year
_SECONDS_SINCE_1970 = {
    "postgresql": "date_part('epoch', clock_timestamp())",
    "mariadb": _MARIADB,
    "mysql": _MARIADB,
    "sqlite": "(julianday('now') - 2440587.5) * 86400",
}
# SQLite rounds down to a millisecond.
_PRECISION_S = 0.002


def database_time(backend: str) -> sa.Label[float]:
    return sa.literal_column(_SECONDS_SINCE_1970[backend], sa.Float).label("now")


class Clock:
    """Runs on by itself between readings of the database's."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() + self._offset

    def agree_with(self, reading: float, asked_at: float, answered_at: float) -> None:
        """It was taken between those monotonic times, so a slow answer moves nothing."""
        earliest, latest = reading - answered_at, reading - asked_at
        self._offset = min(max(self._offset, earliest - _PRECISION_S), latest + _PRECISION_S)
