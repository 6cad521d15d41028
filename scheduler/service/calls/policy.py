"""Applies a fleet file: checked whole, then written as one revision."""

from typing import Any

from oslo_log import log

from scheduler.engine.accounting import with_declaration
from scheduler.errors import InvalidPolicy
from scheduler.model.amounts import Countable
from scheduler.model.parsing import parse
from scheduler.model.policy import Fleet
from scheduler.model.records import HostRecord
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
    for name, spec in given.stacks.items():
        core.stacks.build(name, spec)

    with core.lock:
        with replica.transaction() as transaction:
            changes, table, before = transaction.changes, replica.table, replica.policy
            policy = before.updated(given, prune)
            for entry in given.hosts:
                host = table.get(entry.name)
                held = host.record if host else HostRecord(entry.name)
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
