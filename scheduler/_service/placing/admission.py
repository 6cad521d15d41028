"""Refuses what is small as written, but costly to work on.

These checks are not in the models, which must go on reading whatever a ledger holds.
"""

import contextlib
from collections.abc import Sized

from scheduler._model.flavor import Flavor
from scheduler._model.host_query import HostQuery
from scheduler._model.input.limits import MAX_COLUMNS, MAX_COPIED_SIZE, MAX_TRAITS
from scheduler._model.needs import Needs
from scheduler._model.request import Request
from scheduler._model.translation import needs_of
from scheduler._service.placing.orders import as_meant
from scheduler._service.registry import Call
from scheduler.errors import InvalidRequest


def admitted(call: Call, request: Request) -> Request:
    """The request as it is meant, which inside a lease may be for many more instances."""
    request = as_meant(call, request)
    replica = call.core.replica
    flavors, aliases = request.flavors_used(replica.policy.flavors), replica.policy.pci_aliases
    if len(request.instances or ()) > 1 and request.copied_size(flavors) > MAX_COPIED_SIZE:
        raise InvalidRequest(
            f"request: with a copy for each instance, it is larger than {MAX_COPIED_SIZE:,} "
            "characters; ask for fewer at a time"
        )
    for flavor, _ in flavors or [(Flavor(), 1)]:
        # Resolving the request says what is wrong with a flavor, and with which.
        with contextlib.suppress(ValueError):
            needs = needs_of(flavor, request.query, replica.table.countable, aliases)
            check_needs(needs, "request")
    return request


def check_needs(needs: Needs, field: str) -> None:
    if len(needs.totals) > MAX_COLUMNS:
        raise InvalidRequest(f"{field}: asks for more than {MAX_COLUMNS} resource classes")
    root = needs.root_required
    wanted = () if needs.is_plain else needs.wanted_traits
    if len(wanted) + len(root.wanted) + len(root.forbidden) > MAX_TRAITS:
        raise InvalidRequest(f"{field}: asks for more than {MAX_TRAITS} traits")


def check_conditions(query: HostQuery, free: Sized = ()) -> None:
    if sum(map(len, (*query.capabilities.values(), query.topology, free))) > MAX_COLUMNS:
        raise InvalidRequest(f"hosts are picked by at most {MAX_COLUMNS} conditions, beside traits")
    if len(query.traits) > MAX_TRAITS:
        raise InvalidRequest(f"traits: lists more than {MAX_TRAITS}")
