import contextlib

import amqp
import pytest

from scheduler.bus.guard import QUEUE
from tests.support.cloud import Cloud
from tests.support.plugins import MODULE, Gate
from tests.support.shapes import host


@pytest.fixture
def cloud_on(tmp_path, rabbitmq):
    clouds = []

    def create(ledger):
        clouds.append(Cloud(tmp_path, rabbitmq, ledger))
        return clouds[-1]

    yield create
    for cloud in clouds:
        cloud.close()
    # The next test has another ledger, and need not wait for the broker to miss this one's workers.
    with rabbitmq.connect() as connection, contextlib.suppress(amqp.NotFound):
        connection.channel().queue_delete(QUEUE)


@pytest.fixture
def cloud(cloud_on, sqlite_ledger):
    return cloud_on(sqlite_ledger)


@pytest.fixture
def gate(cloud, tmp_path):
    """Gives the cloud one host, behind a filter that holds every call until the gate opens."""
    plugin = {"name": f"{MODULE}.Gate", "folder": str(tmp_path)}
    cloud.seed({"hosts": [host("h")], "stacks": {"default": {"filters": [plugin]}}})
    return Gate(tmp_path)
