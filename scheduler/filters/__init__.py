"""Filters say which hosts may take an instance. Subclass `HostFilter` to write one."""

from scheduler._engine.judging.site_plugins import HostFilter
from scheduler._engine.judging.views import HostView, InstanceView

__all__ = ["HostFilter", "HostView", "InstanceView"]
