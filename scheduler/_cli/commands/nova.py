"""`nova`: the gateway, and its check."""

import argparse

import yaml

from scheduler._cli.daemon import Daemon
from scheduler._cli.signals import Signals
from scheduler._cli.text import printable


class Nova(Daemon):
    """Answer nova-conductor, in place of nova-scheduler."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--check",
            action="store_true",
            help="only read the cloud: say what would be refused, and print the fleet file that "
            "matches nova.conf",
        )

    def take_action(self, parsed_args: argparse.Namespace) -> int:
        if parsed_args.check:
            return self._check(parsed_args)
        signals = Signals()
        from scheduler._integrations.nova.gateway import Gateway

        conf = self.configure(parsed_args)
        with self.client(parsed_args) as client:
            signals.supervise(Gateway(conf, client).run)
        return 0

    def _check(self, args: argparse.Namespace) -> int:
        from scheduler import _config
        from scheduler._integrations.nova.check import check

        found = check(_config.load(args.config_file))
        print(yaml.safe_dump(found.fleet, sort_keys=False), end="", file=self.app.stdout)
        for kind, lines in (("note", found.notes), ("obstacle", found.obstacles)):
            for line in lines:
                print(f"{kind}: {printable(line)}", file=self.app.stderr)
        return int(bool(found.obstacles))
