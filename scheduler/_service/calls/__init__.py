"""One module for each family of calls. Importing them declares them."""

from scheduler._service.calls import (
    claims,
    decisions,
    entries,
    explaining,
    hosts,
    leases,
    mirrors,
    overview,
    placing,
    policy,
    preview,
    private,
)

__all__ = [
    "claims",
    "decisions",
    "entries",
    "explaining",
    "hosts",
    "leases",
    "mirrors",
    "overview",
    "placing",
    "policy",
    "preview",
    "private",
]
