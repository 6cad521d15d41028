"""`api`, `opennebula` and `slurm`: the ways in, other than the bus and Nova."""

import argparse
import logging
import os
import re

from scheduler.cli.daemons import Daemon, Signals
from scheduler.errors import SchedulerError
from scheduler.extras import needed_by

LOG = logging.getLogger(__name__)


class Api(Daemon):
    """Offer the calls, the dashboard and the metrics over HTTP."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--bind", metavar="ADDRESS:PORT", help="the default is [api] bind")

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        signals = Signals()
        with needed_by("the API", "api"):
            from scheduler.api.server import Server

        conf = self.configure(parsed_args)
        with self.client(parsed_args) as client:
            server = Server(conf, client, parsed_args.bind)
            signals.supervise(server.run, lambda: server.reconfigure(self.configure(parsed_args)))


class OpenNebula(Daemon):
    """Place OpenNebula's VMs, and hold them to their leases."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        signals = Signals()
        with needed_by("the gateway to OpenNebula", "opennebula"):
            from scheduler.integrations.opennebula.gateway import Gateway

        conf = self.configure(parsed_args)
        with self.client(parsed_args) as client:
            signals.supervise(Gateway(conf, client).run)


class _SlurmHook(Daemon):
    name: str

    def job_ids(self) -> list[int]:
        if not re.fullmatch("[0-9]{1,10}", job := os.environ.get("SLURM_JOB_ID", "")):
            self.usage_error("needs the job's number in SLURM_JOB_ID, as slurmctld sets it")
        return [int(job)]

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from scheduler.integrations.slurm.hooks import Hooks

        jobs, conf = self.job_ids(), self.configure(parsed_args)
        try:
            with self.client(parsed_args) as client:
                getattr(Hooks(conf, client, os.environ.get("SLURM_CONF")), self.name)(*jobs)
        except SchedulerError as problem:
            # slurmctld throws away what a hook prints.
            LOG.error("The %s failed: %s", " of job ".join([self.name, *map(str, jobs)]), problem)
            raise


class SlurmProlog(_SlurmHook):
    """Lease a job's resources and create its VMs, as PrologSlurmctld."""

    name = "prolog"


class SlurmEpilog(_SlurmHook):
    """Destroy a job's VMs and end its lease, as EpilogSlurmctld."""

    name = "epilog"


class SlurmSweep(_SlurmHook):
    """Undo what lost epilogs have left, and extend the leases of jobs that were given longer."""

    name = "sweep"

    def job_ids(self) -> list[int]:
        return []
