"""A filter from outside the project, which writes down the instances that it is shown."""

import json
from pathlib import Path

from scheduler.filters import HostFilter


class WitnessFilter(HostFilter):
    def __init__(self, file):
        self.file = Path(file)

    def host_passes(self, host, instance):
        with self.file.open("a") as lines:
            print(json.dumps([instance.uuid, instance.index, instance.properties]), file=lines)
        return True
