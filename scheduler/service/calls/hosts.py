"""The host directory, and reports that come as calls."""

from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator

from scheduler.engine.columns import Mask
from scheduler.engine.host import Host
from scheduler.engine.readings import Reading
from scheduler.engine.routing import check_aggregate
from scheduler.engine.table import HostTable
from scheduler.errors import NotFound
from scheduler.model.amounts import ClassName, Quantity, thousandths
from scheduler.model.parsing import CommaList, Name, Text, as_list, suggest
from scheduler.model.specs import parse_requirement
from scheduler.service.access import OPERATOR
from scheduler.service.registry import Call, declare
from scheduler.service.views import Json, host_detail, host_summary


def _parses(spec: str) -> str:
    parse_requirement(spec)
    return spec


Spec = Annotated[Text, AfterValidator(_parses)]
Specs = Annotated[tuple[Spec, ...], BeforeValidator(as_list)]


@declare(OPERATOR)
def get_host(call: Call, name: Name) -> Json:
    with call.core.lock:
        host = named_host(call, name)
        age = call.core.contacts.ages([host]).get(name)
        return host_detail(call.core.replica.table, host, age)


@declare(OPERATOR)
def list_hosts(
    call: Call,
    capabilities: dict[Name, Specs] | None = None,
    traits: CommaList = (),
    aggregate: Name | None = None,
    topology: dict[Name, Name] | None = None,
    free: dict[ClassName, Quantity] | None = None,
) -> list[Json]:
    with call.core.lock:
        table = call.core.replica.table
        found = np.ones(len(table.hosts), np.bool_)
        for key, specs in (capabilities or {}).items():
            for spec in specs:
                found &= Reading(table, key.removeprefix("capabilities:")).matching(spec)
        for trait in traits:
            found &= _with_trait(table, trait)
        if aggregate:
            check_aggregate(table.policy, aggregate, "aggregate")
            found &= table.members(aggregate)
        for level, name in (topology or {}).items():
            found &= table.located(level, name)
        for resource_class, amount in (free or {}).items():
            found &= table.free(resource_class) >= thousandths(amount)
        hosts = [table.hosts[row] for row in table.rows(found)]
        ages = call.core.contacts.ages(hosts)
        return [host_summary(table, host, ages.get(host.name)) for host in hosts]


@declare(OPERATOR)
def update_capabilities(call: Call, report: Any) -> None:
    parsed = call.core.intake.parse(report)
    with call.core.lock:
        call.core.intake.receive([parsed], direct=call.bus is None)


def named_host(call: Call, name: str) -> Host:
    table = call.core.replica.table
    if host := table.get(name):
        return host
    known = [host.name for host in table.hosts] if call.access.allows("list_hosts") else []
    raise NotFound(f"no host is named {name!r}{suggest(name, known)}")


def _with_trait(table: HostTable, trait: str) -> Mask:
    """`!TRAIT` asks for the hosts without it."""
    name = trait.removeprefix("!")
    having = table.facts("traits", Host.traits).where(name, lambda traits: name in traits)
    return having if name == trait else ~having
