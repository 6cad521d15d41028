"""A placement scheduler for mixed GPU, CPU and bare-metal clouds."""

from typing import TYPE_CHECKING

from scheduler import errors

if TYPE_CHECKING:
    from scheduler._client import Client
    from scheduler._simulation import Simulation

__all__ = ["Client", "Simulation", "errors"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `scheduler --help` need not wait for them.
    if name == "Client":
        from scheduler._client import Client

        return Client
    if name == "Simulation":
        from scheduler._simulation import Simulation

        return Simulation
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
