"""One module for each family of calls. Importing them declares them."""

from scheduler.service.calls import (
    candidates,
    claims,
    decisions,
    entries,
    explaining,
    hints,
    host_life,
    hosts,
    leases,
    moves,
    policy,
    previewing,
    private,
    selecting,
    status,
    topology,
)

__all__ = [
    "candidates",
    "claims",
    "decisions",
    "entries",
    "explaining",
    "hints",
    "host_life",
    "hosts",
    "leases",
    "moves",
    "policy",
    "previewing",
    "private",
    "selecting",
    "status",
    "topology",
]
