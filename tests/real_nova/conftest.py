"""One cloud for all of these tests. Each leaves it without servers."""

import contextlib

import pytest

from tests.real_nova.site import Site
from tests.support.cloud import Cloud
from tests.support.nova.deployment import Nova

#: The last fails every first build.
DRIVERS = dict.fromkeys(("cmp1", "cmp2", "cmp3", "cmp5"), "FakeDriver") | {
    "cmp4": "FakeRescheduleDriver"
}


@pytest.fixture(scope="session")
def deployed(request, tmp_path_factory):
    if not (environment := request.config.option.nova):
        pytest.skip("needs Nova and Placement: run tox -e nova")
    rabbitmq, mariadb = map(request.getfixturevalue, ("rabbitmq", "mariadb"))
    with contextlib.ExitStack() as running:
        folder = tmp_path_factory.mktemp
        nova = running.enter_context(Nova(environment, folder("nova"), rabbitmq, mariadb))
        nova.start(DRIVERS)
        ours = running.enter_context(Cloud(folder("ours"), rabbitmq, mariadb.new_database()))
        yield Site(nova, ours)


@pytest.fixture
def site(deployed):
    yield deployed
    try:
        deployed.wait_for_agreement()
    finally:
        deployed.tidy()
    deployed.wait_for_agreement()
