"""The cloud that a configuration describes."""

from oslo_config import cfg

from scheduler._integrations.nova.compute import Compute
from scheduler._integrations.nova.placement import Placement
from scheduler._integrations.nova.settings import Settings, read_nova_conf
from scheduler._integrations.nova.stacking import isolating_filters
from scheduler._integrations.nova.survey import Survey


class Cloud:
    """Nothing is asked of it yet."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.has_nova_conf = bool(conf.nova.config_files)
        self.nova_conf = read_nova_conf(conf.nova.config_files or conf.config_file)
        self.settings = Settings.of(conf, self.nova_conf)
        lenders = (conf, "placement"), (self.nova_conf, "placement")
        self.placement = Placement.connect(*lenders)
        self.compute = Compute.connect((conf, "nova"), *lenders)
        filters = isolating_filters(self.nova_conf)
        self.survey = Survey(self.placement, self.compute, self.settings.default_zone, filters)
