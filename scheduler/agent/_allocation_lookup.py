"""Learns from the scheduler which providers were claimed for the instances that a node finds.

libvirt knows that a domain has four vCPUs, but not on which NUMA node they were claimed. Reported
on the other one, they would be charged twice: once as the claim, and once as foreign use. And what
is claimed but not reported at all would explain away as much of a stranger's use.
"""

import random
import threading
import time

from oslo_log import log

from scheduler._client import Client
from scheduler.agent._provider_tree import Instances
from scheduler.agent._usage import ReportedAllocations
from scheduler.errors import NotFound

LOG = log.getLogger(__name__)

# A claim can change while its instance does not, as when a resize is confirmed.
_REFRESH_S = 600
_RETRY_S = 30
_OF_INSTANCES = ("pending", "active")


class AllocationLookup:
    """Asks on a thread of its own, so that a slow answer holds up no report."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._claimed: Instances = {}
        self._asked_about: ReportedAllocations = {}
        self._asking: threading.Thread | None = None
        self._due = 0.0

    def claimed(self, host: str, found: ReportedAllocations, timeout: float) -> Instances:
        """What is claimed for each, if anything. One whose first answer is awaited is left out."""
        if not (self._asking and self._asking.is_alive()):
            is_news = any(self._asked_about.get(uuid) != seen for uuid, seen in found.items())
            self._asked_about = found
            self._claimed = {uuid: held for uuid, held in self._claimed.items() if uuid in found}
            if is_news or (found and time.monotonic() >= self._due):
                self._asking = threading.Thread(target=self._ask, args=[host], daemon=True)
                self._asking.start()
        if self._asking:
            self._asking.join(timeout)
        return self._claimed

    def _ask(self, host: str) -> None:
        claimed: Instances = {uuid: {} for uuid in self._asked_about}
        try:
            # The others are the holds of leases, which are no instances.
            claims = [c for c in self._client.list_claims(host) if c["state"] in _OF_INSTANCES]
        except Exception as problem:
            if not isinstance(problem, NotFound):
                LOG.warning("Cannot learn where this node's instances were placed: %s", problem)
            claimed, wait = claimed | self._claimed, _RETRY_S
        else:
            wait = _RETRY_S if any(claim["move"] for claim in claims) else _REFRESH_S
            for claim in claims:
                held = claimed.get(claim["instance_uuid"], {})
                for path, amounts in claim["allocations"].items():
                    here = held.setdefault(path, {})
                    # One that is resized in place has two claims, and holds the larger amounts.
                    here |= {name: max(n, here.get(name, 0)) for name, n in amounts.items()}
        self._claimed, self._due = claimed, time.monotonic() + wait * random.uniform(0.5, 1)
