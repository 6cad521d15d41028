"""`opennebula`."""

import argparse
import os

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
        # pyone would send even a call for this machine, and its password, to `http_proxy`.
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        if others != "*":
            os.environ["no_proxy"] = f"localhost,127.0.0.0/8,::1,{others}"
        with self.client(parsed_args) as client:
            signals.supervise(Gateway(conf, client).run)
