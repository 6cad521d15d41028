"""The calls on hosts: the directory, reports, and taking a host out of service or away."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from scheduler._engine.choosing.routes import check_aggregate
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.topology import levels_of, names_hosts
from scheduler._engine.plugins.conditions import checks_of
from scheduler._model.amounts import ClassName, Quantity, size_of, thousandths
from scheduler._model.claim import Claim, Origin
from scheduler._model.input.parsing import CommaList, Limit, Name, Text
from scheduler._model.policy import Fleet, Policy
from scheduler._model.results import (
    Domain,
    Drain,
    EditResult,
    HostDetail,
    HostState,
    HostSummary,
    NextHome,
)
from scheduler._model.specs import Capabilities, HostQuery
from scheduler._planners.dry_run import DryRun, supposing
from scheduler._planners.moves import move_request
from scheduler._planners.policy import Edit
from scheduler._planners.policy_advice import first_few
from scheduler._service.access import ANYONE, OPERATOR
from scheduler._service.admission import check_conditions, named_host
from scheduler._service.call import Call
from scheduler._service.editing import edit, forward_for_plugins, read_fleet
from scheduler._service.registry import declare
from scheduler._state.state import State
from scheduler._state.views import STATES, host_detail, host_summary, states_of
from scheduler.errors import Conflict, SchedulerError

_DRAINING = "draining"


@declare(OPERATOR, reads=True)
def get_host(call: Call, name: Name) -> HostDetail:
    host, table = named_host(call, name), call.state.table
    age = call.core.liveness.ages([host]).get(name)
    return host_detail(table, host, STATES[states_of(table)[table.row(host)]], age)


@declare(OPERATOR, reads=True, paged_by="name")
def list_hosts(
    call: Call,
    state: HostState | None = None,
    capabilities: Capabilities | None = None,
    traits: CommaList = (),
    aggregate: Name | None = None,
    topology: dict[Name, Name] | None = None,
    free: dict[ClassName, Quantity] | None = None,
    after: Name | None = None,
    limit: Limit | None = None,
) -> list[HostSummary]:
    table = call.state.table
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
    ages = call.core.liveness.ages(hosts)
    return [
        host_summary(table, host, STATES[states[table.row(host)]], ages.get(host.name))
        for host in hosts
    ]


@declare(OPERATOR)
def update_capabilities(call: Call, report: Any) -> None:
    parsed = call.core.intake.parse(report)
    call.refresh()
    call.core.intake.receive([parsed], direct=call.bus is None)


@declare(ANYONE, reads=True)
def list_topology(call: Call) -> list[Domain]:
    table = call.state.table
    hosts = [host for host in table if host.shares_with is None]
    levels, nested = levels_of(hosts, table.hierarchy), table.hierarchy
    if not call.access.sees_hosts:
        levels = [level for level in levels if not names_hosts(table, level)]
    places = [[(at, h.topology[at]) for at in levels if at in h.topology] for h in hosts]
    # A level outside the hierarchy cuts across it, so its domains stand beside the top ones.
    paths = [[step for step in place if step[0] in nested] for place in places]
    paths += [[step] for place in places for step in place if step[0] not in nested]
    return _domains(paths, levels)


def _domains(paths: list[list[tuple[str, str]]], levels: list[str]) -> list[Domain]:
    below: dict[tuple[str, str], list[list[tuple[str, str]]]] = {}
    for first, *rest in filter(None, paths):
        below.setdefault(first, []).append(rest)
    return [
        {"level": level, "name": name, "host_count": len(some), "children": _domains(some, levels)}
        for (level, name), some in sorted(
            below.items(), key=lambda d: (levels.index(d[0][0]), d[0])
        )
    ]


@declare(OPERATOR)
def disable_host(call: Call, name: Name, reason: Text) -> EditResult:
    return _set_disabled(call, "disable_host", name, lambda _: reason)


@declare(OPERATOR)
def enable_host(call: Call, name: Name) -> EditResult:
    return _set_disabled(call, "enable_host", name, lambda _: False)


@declare(OPERATOR)
def drain_host(call: Call, name: Name, reason: Text | None = None) -> Drain:
    """Disable it, and say where each instance would fit once those before it have moved."""
    answer = _set_disabled(call, "drain_host", name, lambda old: reason or old or _DRAINING)
    if theirs := forward_for_plugins(call, call.state.policy, "drain_host", name=name):
        return cast("Drain", theirs)
    return {**answer, "instances": call.read(lambda state: _drained(state, named_host(call, name)))}


@declare(OPERATOR)
def delete_host(call: Call, name: Name, release_claims: bool = False) -> EditResult:
    def propose(policy: Policy) -> Edit:
        host = named_host(call, name)
        instances = sorted({claim.instance_uuid for claim in host.claims.values()})
        if instances and not release_claims:
            raise Conflict(
                f"{name} has claims, for {first_few(instances)}: move them, or use --release-claims"
            )
        leases = sorted({hold.lease_id or "" for hold in host.holds.values()})
        if leases and not release_claims:
            raise Conflict(
                f"{name} has leases, {first_few(leases)}: disable it so that they move, "
                "or use --release-claims"
            )
        # It may report again, and must then be neither another team's nor back in service.
        may_return = host.record.report or host.record.mirror
        disabled = {name: False} if name in policy.disabled and not may_return else {}
        is_reporting = host.record.report and not host.record.down
        warnings = [f"{name} was still reporting, and returns if its agent runs on"]
        fleet = Fleet.model_validate({"disabled": disabled})
        return Edit(fleet, deleted_host=name, warnings=warnings if is_reporting else [])

    return edit(call, "delete_host", propose)


def _set_disabled(
    call: Call, action: str, name: str, reason: Callable[[str | None], str | bool]
) -> EditResult:
    def propose(policy: Policy) -> Edit:
        if name not in policy.disabled:
            named_host(call, name)
        return Edit(read_fleet(call, {"disabled": {name: reason(policy.disabled.get(name))}}))

    return edit(call, action, propose)


def _drained(state: State, host: Host) -> list[NextHome]:
    dry_run = DryRun(supposing(state, state.policy))
    claims = sorted({c.instance_uuid: c for c in host.claims.values()}.values(), key=_turn)
    rows = [_next_home(dry_run, claim, state.seed) for claim in claims]
    for uuid in host.unclaimed():
        if theirs := state.claims_of(uuid):
            why = f"has its claim on {theirs[0].host}, but is still listed here"
            rows.append(_homeless(uuid, theirs[0].project_id, why))
        else:
            rows.append(_homeless(uuid, None, "has no claim here, so its size is unknown"))
    return rows


def _turn(claim: Claim) -> tuple[list[int], str]:
    """The largest first, being the hardest to place."""
    return [-part for part in size_of(Origin.of(claim).instance.demand)], claim.instance_uuid


def _next_home(dry_run: DryRun, claim: Claim, seed: str) -> NextHome:
    state, row = dry_run.state, partial(_homeless, claim.instance_uuid, claim.project_id)
    if moves := state.claims_of(claim.instance_uuid)[1:]:
        return row(f"is moving to {moves[0].host}: confirm or revert that")
    try:
        aggregate, placements = dry_run.place(move_request(state.policy, claim, {}), seed, claim)
    except SchedulerError as problem:
        return row(str(problem))
    dry_run.keep(placements)
    return {**row(None), "fits_on": placements[0].host, "aggregate": aggregate}


def _homeless(uuid: str, project_id: str | None, why: str | None) -> NextHome:
    return NextHome(
        instance_uuid=uuid, project_id=project_id, fits_on=None, aggregate=None, refusal=why
    )
