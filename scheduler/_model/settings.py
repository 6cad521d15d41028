"""The `[scheduler]` options, as the plain value that is passed to whatever needs them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from scheduler._model.amounts import Countable


@dataclass(frozen=True, slots=True)
class Settings:
    host_timeout: float
    claim_timeout: float
    max_alternates: int
    countable_capabilities: Countable
    topology_levels: Sequence[str]
    plugin_modules: Collection[str]
    enable_new_hosts: bool
    decision_retention: float
    max_decisions: int
    project_storage_mb: float
    lease_notice: int
    lease_retention: float
