"""The host directory, and reports that come as calls."""

from typing import Any

import numpy as np

from scheduler._engine.choosing.routing import check_aggregate
from scheduler._engine.judging.finding import checks_of
from scheduler._model.amounts import ClassName, Quantity, thousandths
from scheduler._model.host_query import Capabilities, HostQuery
from scheduler._model.input.parsing import CommaList, Limit, Name
from scheduler._service.access import OPERATOR
from scheduler._service.hosts.states import STATES, State, states_of
from scheduler._service.naming import named_host
from scheduler._service.placing.admission import check_conditions
from scheduler._service.registry import Call, declare
from scheduler._service.views import Json, host_detail, host_summary


@declare(OPERATOR, reads=True)
def get_host(call: Call, name: Name) -> Json:
    with call.core.lock:
        host, table = named_host(call, name), call.core.replica.table
        age = call.core.contacts.ages([host]).get(name)
        return host_detail(table, host, STATES[states_of(table)[table.row(host)]], age)


@declare(OPERATOR, reads=True, paged_by="name")
def list_hosts(
    call: Call,
    state: State | None = None,
    capabilities: Capabilities | None = None,
    traits: CommaList = (),
    aggregate: Name | None = None,
    topology: dict[Name, Name] | None = None,
    free: dict[ClassName, Quantity] | None = None,
    after: Name | None = None,
    limit: Limit | None = None,
) -> list[Json]:
    with call.core.lock:
        table = call.core.replica.table
        states = states_of(table)
        found = states == STATES.index(state) if state else np.ones(len(states), np.bool_)
        query = HostQuery(capabilities=capabilities or {}, traits=traits, topology=topology or {})
        check_conditions(query, free or ())
        for check in checks_of(table, query):
            found &= check.passes
        if aggregate:
            check_aggregate(table.policy, aggregate)
            found &= table.members(aggregate)
        for resource_class, amount in (free or {}).items():
            found &= table.free(resource_class) >= thousandths(amount)
        hosts = [table.hosts[row] for row in table.rows(found)]
        hosts = [host for host in hosts if host.name > (after or "")][:limit]
        ages = call.core.contacts.ages(hosts)
        return [
            host_summary(table, host, STATES[states[table.row(host)]], ages.get(host.name))
            for host in hosts
        ]


@declare(OPERATOR)
def update_capabilities(call: Call, report: Any) -> None:
    parsed = call.core.intake.parse(report)
    with call.core.lock:
        call.core.intake.receive([parsed], direct=call.bus is None)
