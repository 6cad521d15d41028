"""Drivers decide among the hosts that passed the filters. Subclass `Driver` to write one."""

from scheduler._engine.plugins.site import Driver

__all__ = ["Driver"]
