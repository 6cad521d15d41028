"""A command that keeps a log, as its configuration says."""

import argparse
from typing import TYPE_CHECKING

from scheduler._cli.base import Command
from scheduler._cli.text import escape_logs
from scheduler.errors import InvalidConfig

if TYPE_CHECKING:
    from oslo_config import cfg


class Daemon(Command):
    def configure(self, args: argparse.Namespace) -> "cfg.ConfigOpts":
        """Read the configuration, and log as it says."""
        from oslo_config import cfg
        from oslo_log import log

        from scheduler import _config
        from scheduler._config.files import PROJECT

        conf = _config.load(args.config_file, log.register_options)
        conf.set_default("use_stderr", True)
        if self.app.options.debug:
            conf.set_override("debug", True)
        try:
            quiet = ["alembic=WARN", "uvicorn.error=WARN"]
            conf.set_default("default_log_levels", [*log.get_default_log_levels(), *quiet])
            log.setup(conf, PROJECT)
        except (cfg.Error, log.LogConfigError, OSError, ValueError) as problem:
            raise InvalidConfig(f"logging: {problem}") from None
        escape_logs()
        # cliff would log a failure that is about to be printed as well.
        self.app.LOG.disabled = not self.app.options.debug
        return conf
