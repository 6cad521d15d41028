"""What runs on a compute node: it looks at the machine, and publishes what it sees."""

from scheduler.agent._probe_api import Probe
from scheduler.agent._publisher import Publisher

__all__ = ["Probe", "Publisher"]
