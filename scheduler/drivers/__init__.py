"""Drivers decide among the hosts that passed the filters. Subclass `Driver` to write one."""

from scheduler._engine.judging.site_plugins import Driver

__all__ = ["Driver"]
