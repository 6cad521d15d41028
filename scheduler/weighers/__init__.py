"""Weighers rank the hosts that may take an instance. Subclass `HostWeigher` to write one."""

from scheduler._engine.judging.site_plugins import HostWeigher

__all__ = ["HostWeigher"]
