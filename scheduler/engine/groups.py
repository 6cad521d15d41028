"""What a group's policy makes of each host, given where its members are."""

import numpy as np

from scheduler.engine.columns import Numbers
from scheduler.engine.plugins import Check
from scheduler.engine.table import HostTable
from scheduler.engine.topology import Domains
from scheduler.errors import Conflict
from scheduler.model.claim import Origin
from scheduler.model.group import HOST, Group
from scheduler.model.request import Instance


def members_of(table: HostTable, instance: Instance) -> dict[str, set[str]]:
    """The hosts of each other member of its group. One that is moving has two."""
    members: dict[str, set[str]] = {}
    if group := instance.group:
        members = {uuid: set(hosts) for uuid in group.members if (hosts := table.hosts_of(uuid))}
        for claim in table.claims_in_group(instance.project_id, group.name):
            members.setdefault(claim.instance_uuid, set()).add(claim.host)
        members.pop(instance.uuid, None)
    return members


def check_same_rule(table: HostTable, instance: Instance) -> None:
    """A newcomer under a laxer rule would break the one that the members were promised."""
    if group := instance.group:
        claims = table.claims_in_group(instance.project_id, group.name)
        member = next((claim for claim in claims if claim.origin), None)
        if member and (theirs := Origin.of(member).instance.group) and theirs.rule != group.rule:
            raise Conflict(
                f"group {group.name!r} has members under {theirs.rule}, not {group.rule}"
            )


class Standing:
    """Valid until the table changes."""

    def __init__(self, table: HostTable, instance: Instance, group: Group) -> None:
        self._group = group
        self.domains = Domains(table, group.level)
        self._places = [self.domains.of(hosts) for hosts in members_of(table, instance).values()]
        self._counts = self.domains.tally([domain for some in self._places for domain in some])

    @property
    def is_empty(self) -> bool:
        return not self._places

    def checks(self) -> list[Check]:
        """What a hard policy demands."""
        group, known = self._group, self.domains.known
        if group.is_soft:
            return []
        checks = (
            [] if group.level == HOST else [Check(known, f"in no {group.level}", None, "level")]
        )
        where = "" if group.level == HOST else f"in a {group.level} "
        if not group.attracts:
            members = "a member" if group.limit == 1 else f"{group.limit} members"
            cause = f"{where}with {members} of the anti-affinity group {group.name!r}"
            checks.append(Check(self._counts < group.limit, cause))
        elif self._places:
            # Until its move ends, a member that is in two domains could be left in either.
            settled = [domain for some in self._places if len(some) == 1 for domain in some]
            cause = f"outside the {group.level} of the affinity group {group.name!r}"
            if not settled and any(self._places):
                cause = f"closed to the affinity group {group.name!r} until its member's move ends"
            checks.append(Check((self.domains.tally(settled) > 0) | ~known, cause))
        return checks

    def tiers(self) -> Numbers | None:
        """What a soft policy prefers, the lowest most. It outranks any score."""
        if not self._group.is_soft:
            return None
        return np.where(self.domains.known, self._counts * (1 - 2 * self._group.attracts), np.inf)
