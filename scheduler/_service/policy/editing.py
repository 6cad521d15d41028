"""The one way in which the policy changes: checked whole, then written as one revision.

An edit is a function of the policy, worked out again under the ledger's lock. So two operators who
edit at once each build on the other.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from oslo_log import log

from scheduler._engine.fleet.accounting import with_declaration
from scheduler._engine.fleet.membership import EXCEPT
from scheduler._engine.fleet.metadata import family
from scheduler._leases.whole_hosts import with_private_aggregates
from scheduler._model.amounts import Countable
from scheduler._model.devices import PciAlias, alias_counts
from scheduler._model.history import Authorship, HostEdits
from scheduler._model.input.parsing import parse, suggest
from scheduler._model.isolation import FLAVORS_KEY, TENANTS_KEY
from scheduler._model.mirror import MirroredAggregate
from scheduler._model.policy import SECTIONS, Fleet, Policy
from scheduler._model.records import Changes, HostRecord
from scheduler._model.report import Report
from scheduler._model.stacks import Filters
from scheduler._model.translation import needs_of
from scheduler._service.policy.advice import advise, some
from scheduler._service.policy.vetting import check_stacks
from scheduler._service.registry import Call
from scheduler._service.replica import Replica
from scheduler._service.views import Json
from scheduler.errors import Conflict, InvalidPolicy

LOG = log.getLogger(__name__)

_FOR_TENANTS = re.compile("(tenant|project)ids?|filter(tenant|project).*")
_ANY = PciAlias(resource_class="PCI_DEVICE")


@dataclass(frozen=True, slots=True)
class Edit:
    #: The entries to create or replace.
    fleet: Fleet = field(default_factory=Fleet)
    #: The entries to remove, each as its section and name.
    dropped: Collection[tuple[str, str]] = ()
    #: A host to forget, with its claims.
    deleted_host: str | None = None
    warnings: Collection[str] = ()
    #: All the mirrored aggregates, if those change.
    mirrored: Mapping[str, MirroredAggregate] | None = None
    mirrored_filters: Filters = ()

    def applied_to(self, policy: Policy) -> Policy:
        if self.mirrored is not None:
            policy = policy.mirroring(self.mirrored, self.mirrored_filters)
        return policy.updated(self.fleet, self.dropped)


def read_fleet(call: Call, raw: Any) -> Fleet:
    if not isinstance(raw, dict):
        raise InvalidPolicy("a fleet must be a mapping, with keys such as hosts and aggregates")
    if "name" in raw and not raw.keys().isdisjoint(Report.model_fields.keys() - {"name"}):
        raise InvalidPolicy("it is a host's report, and no fleet: list it under hosts")
    fleet = parse(Fleet, raw, InvalidPolicy)
    _check_counts(fleet, call.core.replica.settings.countable_capabilities)
    _check_isolation(fleet, call.core.replica.policy)
    return fleet


def edit(
    call: Call, action: str, propose: Callable[[Policy], Edit], if_version: int | None = None
) -> Json:
    """`propose` runs with the service locked, and refuses by raising."""
    replica = call.core.replica
    countable = replica.settings.countable_capabilities
    check(call, propose)
    changed = None
    with call.core.lock:
        with call.transaction() as transaction:
            changes, before = transaction.changes, replica.policy
            proposal = propose(before)
            policy = proposal.applied_to(before)
            _check_leases(replica, before, policy)
            if proposal.deleted_host:
                _delete(replica, changes, proposal.deleted_host)
                policy = with_private_aggregates(policy, changes.leases)
            else:
                changes.hosts = described(replica, proposal.fleet)
            if changes or policy != before:
                if if_version not in (None, before.version):
                    raise Conflict(f"the policy is at version {before.version}, not {if_version}")
                changes.policy = policy.model_copy(update={"version": before.version + 1})
                changed = _changed(before, policy, changes)
                summary = f"{action}: {changed}"
                changes.authorship = Authorship(call.context.author, summary)
                blanks = map(HostRecord, changes.removed)
                changes.host_edits = host_edits(replica, [*changes.hosts, *blanks])
            known = [
                host.record for host in replica.table.hosts if host.name not in changes.removed
            ]
        after = replica.policy
    if authorship := changes.authorship:
        LOG.info("Policy version %d, by %s: %s", after.version, authorship.author, summary)
    warnings = [*proposal.warnings, *advise(proposal.fleet, before, after, known, countable)]
    return {"version": after.version, "changed": changed, "warnings": warnings}


def check(call: Call, propose: Callable[[Policy], Edit]) -> None:
    """Try the edit, and load its stacks. That may ask other workers, so the ledger is unlocked."""
    with call.core.lock:
        before = call.core.replica.policy
        proposal = propose(before)
        after = proposal.applied_to(before)
        _check_leases(call.core.replica, before, after)
    check_stacks(call, before, after, proposal.fleet.stacks)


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


def host_edits(replica: Replica, records: Iterable[HostRecord]) -> HostEdits:
    pairs = {
        record.name: (replica.record(record.name).declared, record.declared) for record in records
    }
    return {
        name: (old and old.written(), new and new.written())
        for name, (old, new) in pairs.items()
        if old != new
    }


def _delete(replica: Replica, changes: Changes, name: str) -> None:
    changes.removed.append(name)
    claims = replica.host(name).claims.values()
    ended = [claim for claim in claims if claim.host == name]
    changes.ended += [claim.id for claim in ended]
    # An instance that only drew on it as a pool runs on, and must keep the rest of its claim.
    kept = {claim.id: claim.without_pool(name) for claim in claims if claim.host != name}
    for claim in ended:
        for other in replica.claims_of(claim.instance_uuid):
            if other.host != name:
                kept[other.id] = kept.get(other.id, other).without_its_other_end()
    changes.amended += kept.values()
    for key in {hold.lease_id or "" for hold in replica.host(name).holds.values()}:
        changes.leases.append(replica.book.leases[key].without_host(name))


def _check_leases(replica: Replica, before: Policy, after: Policy) -> None:
    for name in sorted(before.governing - after.governing):
        if ids := sorted(key for key, one in replica.book.leases.items() if one.aggregate == name):
            raise Conflict(
                f"aggregate {name!r} must go on governing while it has leases: {some(ids)}"
            )


def _changed(before: Policy, after: Policy, changes: Changes) -> str:
    entries = []
    for section in (*SECTIONS, "disabled", "private"):
        old, new = getattr(before, section), getattr(after, section)
        entries += [f"{section}.{name}" for name in old | new if old.get(name) != new.get(name)]
    entries += ["mirrored_filters"] * (before.mirrored_filters != after.mirrored_filters)
    hosts = [*(record.name for record in changes.hosts), *changes.removed]
    return some([*entries, *(f"hosts.{name}" for name in hosts)])


def _check_counts(fleet: Fleet, countable: Countable) -> None:
    where = ""
    try:
        for name, flavor in fleet.flavors.items():
            where = f"flavors.{name}"
            # Its aliases may come in another file. Until then, requests for it are refused.
            needs_of(flavor, None, countable, dict.fromkeys(alias_counts(flavor.extra_specs), _ANY))
        for index, entry in enumerate(fleet.hosts):
            where = f"hosts[{index}]"
            entry.counts(countable)
    except ValueError as problem:
        raise InvalidPolicy(f"{where}.{problem}") from None


def _check_isolation(fleet: Fleet, policy: Policy) -> None:
    """A slip in what keeps hosts would leave them open. What the policy has already may stay."""
    for name, aggregate in fleet.aggregates.items():
        old = policy.aggregate(name)
        for key, value in sorted(aggregate.metadata.items() - old.metadata.items()):
            if advice := _slip_in(key, value, is_new=key not in old.metadata):
                raise InvalidPolicy(f"aggregates.{name}.metadata.{key}: isolates nothing{advice}")
        if aggregate.accepts and aggregate.accepts != old.accepts:
            patterns = *(aggregate.accepts.projects or ()), *(aggregate.accepts.flavors or ())
            if any(pattern.startswith(EXCEPT) for pattern in patterns):
                raise InvalidPolicy(
                    f"aggregates.{name}.accepts: {EXCEPT} excepts only hosts; list what it takes"
                )


def _slip_in(key: str, value: str, is_new: bool) -> str:
    if trait := re.fullmatch("traits?:(.+)", key, re.I):
        is_right = key.startswith("trait:") and value.strip() == "required"
        return "" if is_right else f"; did you mean 'trait:{trait[1]}' with the value 'required'?"
    if not is_new or family(key) in (TENANTS_KEY, FLAVORS_KEY):
        return ""
    if _FOR_TENANTS.fullmatch(re.sub("[^a-z]", "", key.lower())):
        return f"; did you mean {TENANTS_KEY!r}?"
    return suggest(key, (TENANTS_KEY, FLAVORS_KEY), cutoff=0.88)
