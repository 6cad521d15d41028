"""`opennebula`."""

import argparse

from scheduler._cli.daemon import Daemon
from scheduler._cli.signals import Signals
from scheduler._extras import needed_by


class OpenNebula(Daemon):
    """Place OpenNebula's VMs, and hold them to their leases."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        signals = Signals()
        with needed_by("the gateway to OpenNebula", "opennebula"):
            from scheduler._integrations.opennebula.gateway import Gateway

        conf = self.configure(parsed_args)
        with self.client(parsed_args) as client:
            signals.supervise(Gateway(conf, client).run)
