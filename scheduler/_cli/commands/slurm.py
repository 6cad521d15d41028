"""The `slurm` commands."""

import argparse
import contextlib
import logging
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from scheduler._cli.daemon import Daemon
from scheduler.errors import SchedulerError

if TYPE_CHECKING:
    from scheduler._client import Client
    from scheduler._integrations.slurm.hooks import Hooks


LOG = logging.getLogger(__name__)


class _SlurmHook(Daemon):
    def job(self) -> int:
        if not re.fullmatch("[0-9]{1,10}", job := os.environ.get("SLURM_JOB_ID", "")):
            self.usage_error("needs the job's number in SLURM_JOB_ID, as slurmctld sets it")
        return int(job)

    @contextlib.contextmanager
    def hooks(self, args: argparse.Namespace, what: str) -> Iterator["Hooks"]:
        from scheduler._integrations.slurm.hooks import Hooks

        def connect() -> "Client":
            return opened.enter_context(self.client(args))

        conf = self.configure(args)
        with contextlib.ExitStack() as opened:
            try:
                yield Hooks(conf, connect, os.environ.get("SLURM_CONF"))
            except SchedulerError as problem:
                # slurmctld throws away what a hook prints.
                LOG.error("%s failed: %s", what, problem)
                raise


class SlurmProlog(_SlurmHook):
    """Lease a job's resources and create its VMs, as PrologSlurmctld."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        with self.hooks(parsed_args, f"The prolog of job {self.job()}") as hooks:
            hooks.prolog(self.job())


class SlurmEpilog(_SlurmHook):
    """Destroy a job's VMs and end its lease, as EpilogSlurmctld."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        with self.hooks(parsed_args, f"The epilog of job {self.job()}") as hooks:
            hooks.epilog(self.job())


class SlurmSweep(_SlurmHook):
    """Undo what lost epilogs have left, and extend the leases of jobs that were given longer."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        with self.hooks(parsed_args, "The sweep") as hooks:
            hooks.sweep()
