"""Applies a fleet file: checked whole, then written as one revision."""

import contextlib
from typing import Any

from oslo_log import log

from scheduler.engine.accounting import with_declaration
from scheduler.errors import InvalidPolicy, Unavailable
from scheduler.model.amounts import Countable
from scheduler.model.parsing import Name, parse
from scheduler.model.policy import Fleet, Policy, StackSpec
from scheduler.service.advice import advise
from scheduler.service.registry import Call, declare
from scheduler.service.views import Json

LOG = log.getLogger(__name__)


@declare(operators_only=True)
def apply(call: Call, fleet: Any, prune: bool = False) -> Json:
    core, replica = call.core, call.core.replica
    if not isinstance(fleet, dict):
        raise InvalidPolicy("a fleet must be a mapping, with keys such as hosts and aggregates")
    given = parse(Fleet, fleet, InvalidPolicy)
    _check_counts(given, replica.settings.countable_capabilities)
    with core.lock:
        planned = replica.policy.updated(given, prune)
    for name, spec in given.stacks.items():
        _check_where_it_runs(call, planned, name, spec)

    with core.lock:
        with call.transaction() as transaction:
            changes, table, before = transaction.changes, replica.table, replica.policy
            policy = before.updated(given, prune)
            for entry in given.hosts:
                held = table.record(entry.name)
                record = with_declaration(held, entry, table.countable, changes.revision)
                if record != held:
                    changes.hosts.append(record)
            if changes.hosts or policy != before:
                changes.policy = policy.model_copy(update={"version": before.version + 1})
            known = [host.name for host in table.hosts]
        after = replica.policy
    if changes:
        LOG.info("The policy is now at version %d", after.version)
    return {"version": after.version, "warnings": advise(given, before, after, known)}


@declare(operators_only=True)
def check_stack(call: Call, name: Name, stack: StackSpec) -> None:
    """Between workers: can this one load the stack?"""
    call.core.stacks.build(name, stack)


def _check_where_it_runs(call: Call, policy: Policy, name: str, stack: StackSpec) -> None:
    """A stack's plugins may be installed only on the workers of the aggregates that use it."""
    users = sorted(one for one in policy.governing if policy.stack_of(one)[0] == name)
    if users and not any(map(call.core.serves, users)):
        with contextlib.suppress(Unavailable):
            call.forward(users[0], "check_stack", name=name, stack=stack.model_dump(mode="json"))
            return
    check_stack(call, name, stack)


def _check_counts(fleet: Fleet, countable: Countable) -> None:
    field = ""
    try:
        for name, flavor in fleet.flavors.items():
            field = f"flavors.{name}"
            flavor.demand(countable)
        for index, entry in enumerate(fleet.hosts):
            field = f"hosts[{index}]"
            entry.counts(countable)
    except ValueError as problem:
        raise InvalidPolicy(f"{field}.{problem}") from None
