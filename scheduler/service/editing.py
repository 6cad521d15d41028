"""The one way in which the policy changes: checked whole, then written as one revision.

An edit is a function of the policy, worked out again under the ledger's lock. So two operators who
edit at once each build on the other.
"""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from oslo_log import log

from scheduler.engine.accounting import with_declaration
from scheduler.errors import Conflict, InvalidPolicy, Unavailable
from scheduler.model.amounts import Countable
from scheduler.model.history import Authorship, differences
from scheduler.model.parsing import Name, parse
from scheduler.model.policy import Fleet, Policy
from scheduler.model.records import Changes, HostRecord
from scheduler.model.stacks import StackSpec
from scheduler.service.advice import advise, some
from scheduler.service.registry import BETWEEN_WORKERS, Call, declare
from scheduler.service.replica import Replica
from scheduler.service.views import Json

LOG = log.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Edit:
    #: The entries to create or replace.
    fleet: Fleet = field(default_factory=Fleet)
    #: The entries to remove, each as its section and name.
    dropped: Collection[tuple[str, str]] = ()
    #: A host to forget, with its claims.
    deleted_host: str | None = None
    warnings: Collection[str] = ()


def read_fleet(call: Call, raw: Any) -> Fleet:
    if not isinstance(raw, dict):
        raise InvalidPolicy("a fleet must be a mapping, with keys such as hosts and aggregates")
    fleet = parse(Fleet, raw, InvalidPolicy)
    _check_counts(fleet, call.core.replica.settings.countable_capabilities)
    return fleet


def edit(
    call: Call, action: str, propose: Callable[[Policy], Edit], if_version: int | None = None
) -> Json:
    """`propose` runs with the service locked, and refuses by raising."""
    replica = call.core.replica
    check(call, propose)
    with call.core.lock:
        with call.transaction() as transaction:
            changes, before = transaction.changes, replica.policy
            proposal = propose(before)
            policy = before.updated(proposal.fleet, proposal.dropped)
            if proposal.deleted_host:
                _delete(replica, changes, proposal.deleted_host)
            else:
                changes.hosts = described(replica, proposal.fleet)
            if changes or policy != before:
                if if_version not in (None, before.version):
                    raise Conflict(f"the policy is at version {before.version}, not {if_version}")
                changes.policy = policy.model_copy(update={"version": before.version + 1})
                summary = f"{action}: {_changed(before, policy, changes)}"
                changes.authorship = Authorship(call.context.author, summary)
            known = [host.name for host in replica.table.hosts]
        after = replica.policy
    if authorship := changes.authorship:
        LOG.info("Policy version %d, by %s: %s", after.version, authorship.author, summary)
    warnings = [*proposal.warnings, *advise(proposal.fleet, before, after, known)]
    return {"version": after.version, "warnings": warnings}


def check(call: Call, propose: Callable[[Policy], Edit]) -> None:
    """Try the edit, and load its stacks. That may ask other workers, so the ledger is unlocked."""
    with call.core.lock:
        before = call.core.replica.policy
        proposal = propose(before)
    after = before.updated(proposal.fleet, proposal.dropped)
    users: dict[str, list[str]] = {name: after.users_of(name) for name in proposal.fleet.stacks}
    for aggregate in sorted(after.governing):
        name = after.stack_of(aggregate)[0]
        is_new = aggregate not in before.governing or before.stack_of(aggregate)[0] != name
        if is_new and name not in proposal.fleet.stacks:
            users.setdefault(name, []).append(aggregate)
    for name, aggregates in users.items():
        _check_where_it_runs(call, name, after.stack(name), aggregates)


def described(replica: Replica, fleet: Fleet) -> list[HostRecord]:
    """The records that a fleet file changes."""
    countable, revision = replica.table.countable, replica.revision + 1
    records = {
        entry.name: with_declaration(replica.record(entry.name), entry, countable, revision)
        for entry in fleet.hosts
    }
    for name, reason in fleet.disabled.items():
        if reason is None and (name in records or replica.table.get(name)):
            record = records.get(name) or replica.record(name)
            records[name] = replace(record, awaits_enabling=False)
    return [record for name, record in records.items() if record != replica.record(name)]


@declare(BETWEEN_WORKERS)
def check_stack(call: Call, name: Name, stack: StackSpec) -> None:
    """Can this worker load the stack?"""
    call.core.stacks.build(name, stack)


def _check_where_it_runs(call: Call, name: str, stack: StackSpec, users: list[str]) -> None:
    """A stack's plugins may be installed only on the workers of the aggregates that use it."""
    core, is_checked = call.core, False
    if elsewhere := {aggregate for aggregate in users if not core.serves(aggregate)}:
        with core.lock:
            workers = [w for w in core.replica.workers() if w.is_up(core.replica.clock())]
        topics = {min(theirs) for w in workers if (theirs := elsewhere.intersection(w.topics))}
        for topic in sorted(topics):
            with contextlib.suppress(Unavailable):
                call.forward(topic, "check_stack", name=name, stack=stack.written())
                is_checked = True
    if not is_checked or any(map(core.serves, users)):
        check_stack(call, name, stack)


def _delete(replica: Replica, changes: Changes, name: str) -> None:
    claims = replica.host(name).claims
    changes.removed.append(name)
    changes.ended += claims
    changes.amended += [
        other.without_its_other_end()
        for claim in claims.values()
        for other in replica.claims_of(claim.instance_uuid)
        if other.host != name
    ]


def _changed(before: Policy, after: Policy, changes: Changes) -> str:
    entries = {".".join(difference.path[:2]): None for difference in differences(before, after)}
    hosts = [*(record.name for record in changes.hosts), *changes.removed]
    return some([*entries, *(f"hosts.{name}" for name in hosts)])


def _check_counts(fleet: Fleet, countable: Countable) -> None:
    where = ""
    try:
        for name, flavor in fleet.flavors.items():
            where = f"flavors.{name}"
            flavor.demand(countable)
        for index, entry in enumerate(fleet.hosts):
            where = f"hosts[{index}]"
            entry.counts(countable)
    except ValueError as problem:
        raise InvalidPolicy(f"{where}.{problem}") from None
