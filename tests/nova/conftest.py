import contextlib
import time

import pytest

from tests.support.nova.desk import Desk
from tests.support.nova.imitation import Imitation


@pytest.fixture
def openstack():
    with contextlib.closing(Imitation()) as imitation:
        yield imitation


@pytest.fixture
def nodes(openstack):
    """Three nodes, which the default stack takes in this order. The last has two GPUs."""
    for number, memory in enumerate((65_536, 32_768, 16_384), 1):
        openstack.add_node(f"cmp{number}", MEMORY_MB=memory)
    for number in range(2):
        openstack.add_provider(
            f"cmp3_gpu{number}", "cmp3", ["CUSTOM_A100"], PGPU=1, CUSTOM_PCI_GPU=1
        )
    return openstack


@pytest.fixture
def gateway(openstack, connect, sqlite_ledger, tmp_path):
    """Starts one, on the cloud as it is by then. It polls only when it is prompted to."""
    with contextlib.ExitStack() as running:

        def start(nova_conf=None, clock=time.time, **options):
            desk = Desk(openstack, connect(sqlite_ledger), tmp_path, nova_conf or {}, options)
            return running.enter_context(desk.open(clock))

        yield start
