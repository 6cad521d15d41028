"""The calls on the policy as a whole: a fleet file in or out, and its versions."""

from collections.abc import Callable
from typing import Any, cast

from scheduler._model.input.parsing import Limit
from scheduler._model.policy import SECTIONS, Fleet, Policy
from scheduler._model.records import HostEdits, differences
from scheduler._model.results import DifferenceResult, EditResult, FleetFile, PolicyVersion
from scheduler._planners.policy import Edit
from scheduler._planners.policy_advice import first_few
from scheduler._service.access import OPERATOR
from scheduler._service.call import Call
from scheduler._service.editing import edit, read_fleet
from scheduler._service.registry import declare
from scheduler._state.times import iso_time
from scheduler._state.views import difference_views
from scheduler.errors import NotFound


@declare(OPERATOR)
def apply(
    call: Call, fleet: Any, prune: bool = False, if_version: Limit | None = None
) -> EditResult:
    return edit(call, "apply", applying(read_fleet(call, fleet), prune), if_version)


@declare(OPERATOR, reads=True)
def export(call: Call) -> FleetFile:
    policy = call.state.policy
    entries = [host.record.declared for host in call.state.table]
    hosts = [entry.written() for entry in entries if entry]
    hosts.sort(key=lambda entry: entry["name"])
    return cast("FleetFile", policy.written() | {"hosts": hosts})


@declare(OPERATOR, reads=True)
def list_policy_versions(call: Call, limit: Limit | None = None) -> list[PolicyVersion]:
    with call.state.history() as session:
        versions = session.policies.history(limit)
    return [
        {"version": number, "applied_at": iso_time(at), "author": by.author, "summary": by.summary}
        for number, at, by in versions
    ]


@declare(OPERATOR, reads=True)
def diff_policy(
    call: Call, old: Limit | None = None, new: Limit | None = None
) -> list[DifferenceResult]:
    after = _version(call, new)
    before = _version(call, max(0, after.version - 1) if old is None else old)
    return difference_views(differences(before, after, _host_edits(call, before, after)))


@declare(OPERATOR)
def rollback_policy(call: Call, version: Limit, if_version: Limit | None = None) -> EditResult:
    """A host that was disabled for repair must not come back with an old stack."""
    old = _version(call, version)
    fleet = Fleet(**{section: getattr(old, section) for section in SECTIONS})

    edits = _host_edits(call, old, _version(call, None))
    redescribed = sorted(name for name, (before, after) in edits.items() if before and after)

    def propose(policy: Policy) -> Edit:
        left_alone = {
            "enables and disables no host": sorted(policy.disabled.keys() ^ old.disabled.keys()),
            "restores no entry under hosts": redescribed,
        }
        warnings = [
            f"a rollback {what}, so these stay as they are: {first_few(hosts)}"
            for what, hosts in left_alone.items()
            if hosts
        ]
        return Edit(fleet, policy.entries(), warnings=warnings)

    return edit(call, f"rollback to {version}", propose, if_version)


def applying(fleet: Fleet, prune: bool) -> Callable[[Policy], Edit]:
    return lambda policy: Edit(fleet, policy.entries() if prune else ())


def _host_edits(call: Call, before: Policy, after: Policy) -> HostEdits:
    with call.state.history() as session:
        return session.policies.host_edits(before.version, after.version)


def _version(call: Call, version: int | None) -> Policy:
    newest = call.state.policy
    if version is None:
        return newest
    with call.state.history() as session:
        policy = session.policies.as_of(version)
    if policy is None and version:
        raise NotFound(f"the policy has no version {version}: its newest is {newest.version}")
    return policy or Policy()
