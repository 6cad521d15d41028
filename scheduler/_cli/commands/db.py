"""`db upgrade`."""

import argparse
import contextlib

from scheduler._cli.base import Command


class UpgradeLedger(Command):
    """Create the ledger's tables, or bring them to this release's format."""

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        from scheduler import _config
        from scheduler._ledger.databases.database import Database
        from scheduler._ledger.schema import FORMAT
        from scheduler._ledger.upgrade import upgrade

        url = _config.ledger_url(_config.load(parsed_args.config_file))
        with contextlib.closing(Database(url, patient=True)) as database:
            before, after = upgrade(database)
        state = "is already at" if before == after else "is now at"
        remark = f", which this release of format {FORMAT} can use" if after > FORMAT else ""
        print(
            f"The ledger at {database.name} {state} format {after}{remark}.", file=self.app.stdout
        )
