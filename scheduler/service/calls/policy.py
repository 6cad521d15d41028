"""The calls on the policy as a whole: a fleet file in or out, and its versions."""

from collections.abc import Callable
from typing import Any

from scheduler.errors import NotFound
from scheduler.model.history import differences
from scheduler.model.parsing import Limit
from scheduler.model.policy import Fleet, Policy
from scheduler.service.access import OPERATOR
from scheduler.service.advice import some
from scheduler.service.editing import Edit, edit, read_fleet
from scheduler.service.registry import Call, declare
from scheduler.service.views import Json, difference_views, iso_time


@declare(OPERATOR)
def apply(call: Call, fleet: Any, prune: bool = False, if_version: Limit | None = None) -> Json:
    return edit(call, "apply", applying(read_fleet(call, fleet), prune), if_version)


@declare(OPERATOR)
def export(call: Call) -> Json:
    with call.core.lock:
        policy = call.core.replica.policy
        entries = [host.record.declared for host in call.core.replica.table.hosts]
    hosts = [entry.model_dump(mode="json", exclude_defaults=True) for entry in entries if entry]
    return policy.written() | {"hosts": sorted(hosts, key=lambda entry: entry["name"])}


@declare(OPERATOR)
def policy_history(call: Call, limit: Limit | None = None) -> list[Json]:
    with call.core.lock, call.core.replica.ledger.session() as session:
        versions = session.policies.history(limit)
    return [
        {"version": number, "applied_at": iso_time(at), "author": by.author, "summary": by.summary}
        for number, at, by in versions
    ]


@declare(OPERATOR)
def policy_diff(call: Call, old: Limit | None = None, new: Limit | None = None) -> list[Json]:
    after = _version(call, new)
    before = _version(call, max(0, after.version - 1) if old is None else old)
    return difference_views(differences(before, after))


@declare(OPERATOR)
def rollback(call: Call, version: Limit, if_version: Limit | None = None) -> Json:
    """A host that was disabled for repair must not come back with an old stack."""
    old = _version(call, version)
    fleet = Fleet(stacks=old.stacks, aggregates=old.aggregates, flavors=old.flavors)

    def propose(policy: Policy) -> Edit:
        hosts = sorted(policy.disabled.keys() ^ old.disabled.keys())
        warning = "a rollback enables and disables no host, so these stay as they are: "
        return Edit(fleet, policy.entries(), warnings=[warning + some(hosts)] if hosts else [])

    return edit(call, f"rollback to {version}", propose, if_version)


def applying(fleet: Fleet, prune: bool) -> Callable[[Policy], Edit]:
    return lambda policy: Edit(fleet, policy.entries() if prune else ())


def _version(call: Call, version: int | None) -> Policy:
    with call.core.lock, call.core.replica.ledger.session() as session:
        newest = call.core.replica.policy
        policy = newest if version is None else session.policies.as_of(version)
    if policy is None and version:
        raise NotFound(f"the policy has no version {version}: its newest is {newest.version}")
    return policy or Policy()
