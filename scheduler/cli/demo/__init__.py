"""`demo`: a short story, told with the real service on a ledger of its own."""

import argparse
import tempfile
from pathlib import Path

from scheduler.cli.base import Command


class Demo(Command):
    """Watch GPUs be placed, run out, and come back with a broadcast."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--transport-url",
            metavar="URL",
            help="run workers and agents as processes, over this broker. The default is "
            "[DEFAULT] transport_url; with none, everything runs in this process",
        )

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from scheduler import config
        from scheduler.cli.demo import stage, story

        conf = config.load(parsed_args.config_file)
        url = parsed_args.transport_url or conf.transport_url
        with tempfile.TemporaryDirectory(prefix="scheduler-demo-") as scratch:
            folder = Path(scratch)
            cloud = stage.OnABus(folder, url, conf.config_file) if url else stage.InProcess(folder)
            with cloud:
                story.tell(cloud, lambda line: print(line, file=self.app.stdout, flush=True))
