"""The commands, as their parsers have them."""

from scheduler._cli.app import Scheduler
from scheduler._cli.commands import COMMANDS


def parsers():
    app = Scheduler()
    return {name: command(app, None).get_parser(name) for name, command in COMMANDS.items()}
