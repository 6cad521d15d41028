"""Learns from the scheduler which providers were claimed for the instances that a node finds.

libvirt knows that a domain has four vCPUs, but not on which NUMA node they were claimed. Reported
on the other one, they would be charged twice: once as the claim, and once as foreign use.
"""

import random
import time

from oslo_log import log

from scheduler.agent.fragment import Instances
from scheduler.client import Client
from scheduler.errors import NotFound, SchedulerError
from scheduler.model.amounts import MEMORY_MB, VCPU

LOG = log.getLogger(__name__)

# A claim can change while its instance does not, as when a resize is confirmed.
_REFRESH_S = 600
_RETRY_S = 30


class Whereabouts:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._claimed: Instances = {}
        self._asked_about: Instances = {}
        self._due = 0.0

    def settle(self, host: str, found: Instances) -> Instances:
        """`found`, with each instance that has a claim put where the claim is."""
        is_news = any(self._asked_about.get(uuid) != seen for uuid, seen in found.items())
        self._asked_about = found
        if is_news or (found and time.monotonic() >= self._due):
            self._ask(host)
        return {uuid: _joined(self._claimed.get(uuid, {}), seen) for uuid, seen in found.items()}

    def _ask(self, host: str) -> None:
        try:
            claims = self._client.list_claims(host)
        except SchedulerError as problem:
            if not isinstance(problem, NotFound):
                LOG.warning("Cannot learn where this node's instances were placed: %s", problem)
            self._due = time.monotonic() + _RETRY_S * random.uniform(0.5, 1)
            return
        self._due = time.monotonic() + _REFRESH_S * random.uniform(0.5, 1)
        self._claimed = {}
        for claim in claims:
            held = self._claimed.setdefault(claim["instance_uuid"], {})
            for path, amounts in claim["allocations"].items():
                here = held.setdefault(path, {})
                # One that is resized in place has two claims, and holds the larger amounts.
                here |= {name: max(amount, here.get(name, 0)) for name, amount in amounts.items()}


def _joined(
    claimed: dict[str, dict[str, float]], seen: dict[str, dict[str, float]]
) -> dict[str, dict[str, float]]:
    """The claim, and whatever the instance is seen to have beyond it."""
    joined = {path: dict(amounts) for path, amounts in claimed.items()}
    covered: dict[str, float] = {}
    by_name = {path.rpartition("/")[2]: path for path in claimed}
    for path, amounts in seen.items():
        here = joined.setdefault(by_name.get(path.rpartition("/")[2], path), {})
        for name, amount in amounts.items():
            # A device is the one that it is seen to be. These may be claimed anywhere.
            if name in (VCPU, MEMORY_MB) or "/" not in path:
                covered.setdefault(name, sum(held.get(name, 0) for held in claimed.values()))
                here[name] = here.get(name, 0) + max(0, amount - covered[name])
                covered[name] = max(0, covered[name] - amount)
            else:
                here[name] = max(here.get(name, 0), amount)
    return joined
