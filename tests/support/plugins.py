"""Plugins that let a test look into, or interrupt, a decision."""

import sys
from pathlib import Path

from scheduler._engine.plugins.base import ColumnWeigher
from scheduler.drivers import Driver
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
    extra_spec_keys = "role:*"  # as is easily written for a tuple of one

    def __init__(self, key="role"):
        self.key = key

    def describe_hints(self):
        return [{"name": "role", "description": "Any value will do."}]

    def host_passes(self, host, instance):
        return host.capabilities.get(self.key) == instance.properties.get("role")


class PriceWeigher(ColumnWeigher):
    def weights(self, table, rows, instance):
        return table.numbers("price", lambda host: float(host.facts["price"])).take(rows)


class Vandal(HostFilter):
    def host_passes(self, host, instance):
        host.capabilities["tags"].clear()
        host.free["VCPU"] = 0
        for mapping in (instance.hints, instance.properties, instance.flavor.extra_specs):
            mapping.clear()
        return True


class Wordy(HostFilter, HostWeigher, Driver):
    """Has attributes of its own under names that the engine also uses."""

    meets = room = turns = weights = favours = takes_whole_hosts = multiplier_key = "mine"

    def host_passes(self, host, instance):
        return True

    def weigh(self, host, instance):
        return host.name == "b"

    def order(self, hosts, instance):
        return hosts


class Broken(HostFilter):
    def host_passes(self, host, instance):
        if instance.index:
            raise KeyError("oops")
        return True


class Telling(HostFilter):
    def host_passes(self, host, instance):
        raise KeyError(host.name)


class NearestNumber(HostWeigher):
    def weigh(self, host, instance):
        return -abs(host.capabilities["number"] - instance.index)


class _Failing:
    def __init__(self, how="raise"):
        self.how = how

    def fail(self, *_):
        if self.how == "exit":
            sys.exit("goodbye")
        raise RuntimeError("oops")

    host_passes = weigh = order = fail


class FailingFilter(_Failing, HostFilter):
    pass


class FailingWeigher(_Failing, HostWeigher):
    pass


class FailingDriver(_Failing, Driver):
    pass


class Backwards(Driver):
    def __init__(self, skip=None):
        self.skip = skip

    def order(self, hosts, instance):
        return sorted((h for h in hosts if h.name != self.skip), key=lambda h: h.name, reverse=True)


class Stutter(Driver):
    def order(self, hosts, instance):
        return hosts * 2


class FloorWeigher(HostWeigher):
    """Has the soft hint `floor`."""

    def describe_hints(self):
        schema = {"type": "integer", "minimum": 0}
        return [{"name": "floor", "description": "Prefer this floor.", "schema": schema}]

    def honors(self, hint, host, instance):
        return host.capabilities.get("floor") == instance.hints.get("floor")

    def weigh(self, host, instance):
        return self.honors("floor", host, instance)


class Declaring(HostFilter):
    def __init__(self, hint):
        self.hint = hint

    def describe_hints(self):
        return [self.hint]

    def host_passes(self, host, instance):
        return True


class InterruptedLoading(Interrupted):
    def __init__(self):
        self.host_passes(None, None)


class Anything(HostFilter):
    def __init__(self, **options):
        pass

    def host_passes(self, host, instance):
        return True


class Misdeclared(Anything):
    extra_spec_keys = None
