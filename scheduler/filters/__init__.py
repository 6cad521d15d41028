"""Filters say which hosts may take an instance. Subclass `HostFilter` to write one."""

from scheduler._engine.plugins.site import HostFilter, HostView, InstanceView

__all__ = ["HostFilter", "HostView", "InstanceView"]
