"""The one word for how a host stands."""

from typing import Literal, get_args

import numpy as np

from scheduler._engine.fleet.columns import Rows
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.table import HostTable

#: Of several that apply, the last counts. A faulty host still gives out its sound devices.
State = Literal["up", "faulty", "disabled", "down"]
STATES: tuple[State, ...] = get_args(State)
IN_SERVICE = STATES[:2]


def states_of(table: HostTable) -> Rows:
    """For each host, the position of its state in `STATES`."""
    is_faulty = table.numbers("faulty", _has_a_fault).astype(np.intp)
    return np.where(table.up(), np.where(table.enabled(), is_faulty, 2), 3)


def count_by_state(table: HostTable) -> dict[State, int]:
    """Shared pools are left out."""
    states = np.delete(states_of(table), list(map(table.row, table.pools_in(None))))
    return dict(zip(STATES, np.bincount(states, minlength=len(STATES)).tolist(), strict=True))


def _has_a_fault(host: Host) -> bool:
    return any(stock.fault for stock in host.stocks.values())
