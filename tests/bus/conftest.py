import contextlib

import pytest

from tests.support.plugins import MODULE, Gate
from tests.support.relay import Relay
from tests.support.shapes import host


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
