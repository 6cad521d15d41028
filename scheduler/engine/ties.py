"""Orders hosts by score, and equal ones by lot.

Were ties settled by name, parallel workers would all want one host, and all but one would have to
choose again. A host's lot depends only on its name and the draw, so a decision can be replayed.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from scheduler.engine.columns import Numbers, Rows
from scheduler.engine.table import HostTable

Lots = NDArray[np.uint64]

# Scanning for the best is cheaper than sorting, up to about this many times.
_SCANS = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)


def draw_lots(table: HostTable, rows: Rows, draw: str) -> Lots:
    tickets = table.numbers("tickets", lambda host: _digest(host.name)).take(rows)
    lots = (tickets.astype(np.uint64) ^ np.uint64(_digest(draw))) * _ODD
    # Multiplying mixes upwards only, so the high bits are folded down and it is done again.
    mixed: Lots = (lots ^ (lots >> np.uint64(32))) * _ODD
    return mixed


def best_first(scores: Numbers, lots: Lots) -> Iterator[int]:
    left = scores.copy()
    for _ in range(min(_SCANS, len(scores))):
        tied = np.flatnonzero(left == left.max())
        best = int(tied[lots[tied].argmin()])
        left[best] = -np.inf
        yield best
    yield from np.lexsort((lots, -scores))[_SCANS:].tolist()


def _digest(text: str) -> int:
    """48 bits, which a float64 column holds exactly."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())
