"""Weighers rank the hosts that may take an instance. Subclass `HostWeigher` to write one."""

from scheduler._engine.plugins.site import HostWeigher

__all__ = ["HostWeigher"]
