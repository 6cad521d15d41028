"""Filters say which hosts may take an instance. Subclass `HostFilter` to write one."""

from scheduler._engine.judging.plugins import HostFilter

__all__ = ["HostFilter"]
