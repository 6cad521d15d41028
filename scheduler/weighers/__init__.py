"""Weighers rank the hosts that may take an instance. Subclass `HostWeigher` to write one."""

from scheduler.engine.plugins import HostWeigher

__all__ = ["HostWeigher"]
