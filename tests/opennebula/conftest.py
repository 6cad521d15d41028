import pytest

from scheduler import Simulation, _config
from scheduler._integrations.opennebula.gateway import Gateway
from tests.support.cloud import write_config
from tests.support.oned import SESSION, Oned


class Site:
    """OpenNebula, the scheduler and the gateway between them, on one clock."""

    def __init__(self, folder, scheduler, oned):
        self.folder, self.scheduler, self.oned = folder, scheduler, oned
        (folder / "one_auth").write_text(f"{SESSION}\n")
        self.restart()

    def restart(self, **options):
        options = {"endpoint": self.oned.url, "auth_file": "one_auth"} | options
        self.config = write_config(self.folder / "one.conf", opennebula=options)
        self.gateway = Gateway(_config.load(self.config), self.scheduler, self.scheduler.now_s)

    def round(self, after=0):
        self.scheduler.advance(after)
        self.gateway.run_round()

    def run(self, after=0):
        """Rounds, until nothing more happens."""
        self.scheduler.advance(after)
        for _ in range(3):
            self.round()
            self.oned.settle()

    def claims(self):
        held = (c for c in self.scheduler.list_claims() if c["state"] in ("pending", "active"))
        return {int(claim["instance_uuid"].removeprefix("@one-")): claim["host"] for claim in held}

    def calls(self, method):
        return [arguments for name, *arguments in self.oned.changes if name == method]

    def actions(self, vm):
        return [action for action, number in self.calls("action") if number == vm.id]

    def lease_of(self, vm, suffix=""):
        return self.scheduler.get_lease(f"@one-{vm.id}-{vm.submitted_at}{suffix}")


@pytest.fixture
def site(tmp_path, pytestconfig):
    with Simulation() as scheduler:
        scheduler.now_s = lambda: scheduler.now.timestamp()
        with Oned(scheduler.now_s, pytestconfig.option.opennebula_schemas) as oned:
            yield Site(tmp_path, scheduler, oned)


@pytest.fixture
def oned(site):
    return site.oned
