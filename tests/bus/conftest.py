import contextlib

import amqp
import pytest

from scheduler._bus.guard import QUEUE
from tests.support.cloud import Cloud
from tests.support.plugins import MODULE, Gate
from tests.support.relay import Relay
from tests.support.shapes import host


@pytest.fixture
def cloud_on(tmp_path, rabbitmq):
    clouds = []

    def create(ledger, url=None):
        clouds.append(Cloud(tmp_path, rabbitmq, ledger, url))
        return clouds[-1]

    yield create
    for cloud in clouds:
        cloud.close()
    # The next test has another ledger, and need not wait for the broker to miss this one's workers.
    # Nor must it hear the events of this one's leases.
    for queue in (QUEUE, "scheduler-events.info"):
        with rabbitmq.connect() as connection, contextlib.suppress(amqp.NotFound):
            connection.channel().queue_delete(queue)


@pytest.fixture
def cloud(cloud_on, sqlite_ledger):
    return cloud_on(sqlite_ledger)


@pytest.fixture
def relay(rabbitmq):
    """Makes more addresses for the broker. Each refuses connections until it is opened."""
    with contextlib.ExitStack() as relays:
        yield lambda: relays.enter_context(contextlib.closing(Relay(rabbitmq.port)))


@pytest.fixture
def gate(cloud, tmp_path):
    """Gives the cloud one host, behind a filter that holds every call until the gate opens."""
    plugin = {"name": f"{MODULE}.Gate", "folder": str(tmp_path)}
    cloud.seed({"hosts": [host("h")], "stacks": {"default": {"filters": [plugin]}}})
    return Gate(tmp_path)
