"""Plugins that let a test look into, or interrupt, a decision."""

from pathlib import Path

from scheduler.filters import HostFilter
from scheduler.weighers import HostWeigher
from tests.support.waiting import wait_until

MODULE = __name__

#: Each is called once, by the next `Interrupted` filter to run.
interruptions = []


class Interrupted(HostFilter):
    def host_passes(self, host, instance):
        while interruptions:
            interruptions.pop()()
        return True


class Gate(HostFilter):
    """Holds a call in another process until the test lets it go."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def host_passes(self, host, instance):
        with (self.folder / "entered").open("a") as entered:
            entered.write("x")
        return wait_until((self.folder / "open").exists)

    def entries(self):
        entered = self.folder / "entered"
        return len(entered.read_text()) if entered.exists() else 0

    def open(self):
        (self.folder / "open").touch()


class RoleFilter(HostFilter):
    extra_spec_keys = ("role:*",)

    def __init__(self, key="role"):
        self.key = key

    def describe_hints(self):
        return [{"name": "role", "description": "Any value will do."}]

    def host_passes(self, host, instance):
        return host.capabilities.get(self.key) == instance.properties.get("role")


class Vandal(HostFilter):
    def host_passes(self, host, instance):
        host.capabilities["tags"].clear()
        host.free["VCPU"] = 0
        return True


class Broken(HostFilter):
    def host_passes(self, host, instance):
        if instance.index:
            raise KeyError("oops")
        return True


class NearestNumber(HostWeigher):
    def weigh(self, host, instance):
        return -abs(host.capabilities["number"] - instance.index)
