"""How a lease of whole hosts chooses them, and becomes a private aggregate."""

from collections.abc import Iterable, Iterator

from scheduler._engine.fleet.table import HostTable
from scheduler._engine.plugins.base import Check, ColumnFilter
from scheduler._engine.plugins.conditions import checks_of
from scheduler._engine.plugins.stack import NamedPlugin, Stack
from scheduler._model.amounts import DISK_GB, MEMORY_MB
from scheduler._model.lease import Lease
from scheduler._model.policy import DEFAULT, Policy, PrivateAggregate
from scheduler._model.request import Instance
from scheduler._model.specs import HostQuery
from scheduler.drivers._built_in import BareMetalDriver

#: A hypervisor always reports some use of these, and is empty none the less.
USED_BY_THE_SYSTEM = MEMORY_MB, DISK_GB


class _EmptyHosts(BareMetalDriver):
    tolerated = USED_BY_THE_SYSTEM


class _Wanted(ColumnFilter):
    def __init__(self, query: HostQuery) -> None:
        self._query = query

    def checks(self, table: HostTable, instance: Instance) -> Iterator[Check]:
        return checks_of(table, self._query)


def choosing_hosts(own: Stack, wanted: HostQuery) -> Stack:
    """There is no flavor or image to judge, so none of its `own` filters applies."""
    filters = (NamedPlugin("asked for", _Wanted(wanted), ()),)
    return Stack(own.name, NamedPlugin("whole hosts", _EmptyHosts(), ()), filters, ())


def shares_metal(policy: Policy, source: str, stack: str | None) -> str | None:
    """An objection. Only an operator knows whether bare metal has become a hypervisor."""
    is_shared = stack and stack in policy.stack_names and not policy.stack(stack).gives_whole_hosts
    if is_shared and policy.gives_whole_hosts(source):
        return f"{stack!r} would put several instances on one bare-metal node"
    return None


def about_hosts(refusal: str) -> str:
    """The engine places an instance for each host, but the caller asked for none."""
    return refusal.replace(" instances fit;", " hosts were found;", 1)


def with_private_aggregates(policy: Policy, leases: Iterable[Lease]) -> Policy:
    """The policy with its private aggregates as these leases now have them."""
    private = dict(policy.private)
    for lease in leases:
        if not lease.private:
            continue
        was = private.pop(lease.private.name, None)
        if lease.is_live:
            hosts = sorted(hold.host for hold in lease.holds if lease.state == "active")
            private[lease.private.name] = PrivateAggregate(
                project_id=lease.project_id or "",
                lease_id=lease.id,
                source=lease.aggregate,
                stack=was.stack if was else lease.private.stack or DEFAULT,
                hosts=tuple(hosts),
            )
    return policy.model_copy(update={"private": private})
