"""Creates and destroys VMs, by the site's commands."""

import json
import os
import shlex
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from oslo_config import cfg

from scheduler._client import Json
from scheduler._integrations.slurm.programs import output_of
from scheduler._integrations.slurm.sizing import node_of
from scheduler.errors import InvalidConfig

_AT_ONCE = 16


class SiteCommand:
    def __init__(self, options: cfg.ConfigOpts.GroupAttr, name: str) -> None:
        self._options = options
        try:
            self._words = shlex.split(options[name] or "")
        except ValueError as problem:
            raise InvalidConfig(f"[slurm] {name}: {problem}") from None
        if not self._words:
            raise InvalidConfig(f"[slurm] {name}: is required")

    def run(self, job: int, claim: Json) -> None:
        # A sweep has no job's variables, or another job's, so no command may come to need them.
        environment = {name: os.environ[name] for name in ("HOME", "LANG") if name in os.environ}
        environment |= {
            "PATH": self._options.command_path,
            "SLURM_JOB_ID": str(job),
            "SCHEDULER_INSTANCE": claim["instance_uuid"],
            "SCHEDULER_NODE": node_of(claim["instance_uuid"]),
            "SCHEDULER_HOST": claim["host"],
            "SCHEDULER_ALLOCATIONS": json.dumps(claim["allocations"]),
        }
        output_of(self._words, environment, self._options.command_timeout)


def for_each(claims: Iterable[Json], act: Callable[[Json], None]) -> None:
    """Several at once. The first failure is raised only when none is still at work."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        outcomes = [pool.submit(act, claim) for claim in claims]
    for outcome in outcomes:
        outcome.result()
