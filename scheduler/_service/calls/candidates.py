"""Lists the ways in which the fleet could serve a query. It uses no stack, and claims nothing."""

import itertools
from collections.abc import Iterator

from scheduler._engine.fitting.budget import TOO_HARD, OverBudget
from scheduler._engine.fitting.fitter import Fitter
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.conditions import within_reach
from scheduler._model.amounts import Allocations
from scheduler._model.input.parsing import Limit, Text
from scheduler._model.needs import Needs
from scheduler._model.query_syntax import parse_query
from scheduler._model.translation import needs_of_query
from scheduler._service.access import OPERATOR
from scheduler._service.placing.admission import check_needs
from scheduler._service.registry import Call, declare
from scheduler._service.views import Json, allocations_view
from scheduler.errors import InvalidRequest

MAX_CANDIDATES = 100_000


@declare(OPERATOR, reads=True)
def candidates(call: Call, query: Text, limit: Limit | None = None) -> list[Json]:
    try:
        parsed = parse_query(query)
        needs = needs_of_query(parsed)
    except ValueError as problem:
        raise InvalidRequest(f"query: {problem}") from None
    check_needs(needs, "query")
    most = min(n for n in (limit, parsed.limit, MAX_CANDIDATES + 1) if n is not None)
    try:
        with call.core.lock:
            found = list(itertools.islice(_distinct(call.core.replica.table, needs), most))
    except OverBudget:
        raise InvalidRequest(f"query: {TOO_HARD}") from None
    if len(found) > MAX_CANDIDATES:
        raise InvalidRequest(f"query: has more than {MAX_CANDIDATES:,} candidates; give a limit")
    return list(map(allocations_view, found))


def _distinct(table: HostTable, needs: Needs) -> Iterator[Allocations]:
    anchors = table.up() & table.enabled() & table.public() & ~table.named(table.unheard)
    for name, amount in needs.totals.items():
        anchors &= within_reach(table, name) >= amount
    fitter = Fitter(table)
    # Pools alone may serve it, and then do so around each of their hosts.
    seen = set()
    for row in table.rows(anchors):
        for way in fitter.candidates(table.hosts[row], needs):
            key = frozenset((path, *pair) for path, some in way.items() for pair in some.items())
            if key not in seen:
                seen.add(key)
                yield way
