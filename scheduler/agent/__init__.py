"""What runs on a compute node: it looks at the machine, and publishes what it sees."""

from scheduler.agent._publisher import Publisher
from scheduler.agent._site_probe import Probe

__all__ = ["Probe", "Publisher"]
