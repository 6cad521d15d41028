"""One module for each family of calls. Importing them declares them."""

from scheduler.service.calls import (
    claims,
    decisions,
    entries,
    explaining,
    hints,
    host_life,
    hosts,
    moves,
    policy,
    previewing,
    selecting,
    status,
)

__all__ = [
    "claims",
    "decisions",
    "entries",
    "explaining",
    "hints",
    "host_life",
    "hosts",
    "moves",
    "policy",
    "previewing",
    "selecting",
    "status",
]
