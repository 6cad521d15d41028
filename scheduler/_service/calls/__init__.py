"""One module for each family of calls. Importing them declares them."""

from scheduler._service.calls import (  # noqa: F401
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
