"""`api`."""

import argparse

from scheduler._cli.daemon import Daemon
from scheduler._cli.signals import Signals
from scheduler._extras import needed_by


class Api(Daemon):
    """Offer the calls, the dashboard and the metrics over HTTP."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--bind", metavar="ADDRESS:PORT", help="the default is [api] bind")

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        signals = Signals()
        with needed_by("the API", "api"):
            from scheduler._api.server import Server

        conf = self.configure(parsed_args)
        with self.client(parsed_args) as client:
            server = Server(conf, client, parsed_args.bind)
            signals.supervise(server.run, lambda: server.reconfigure(self.configure(parsed_args)))
