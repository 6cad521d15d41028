"""Users' text stays text in topics and in a worker's log."""

import pytest

from scheduler import errors
from tests.support.shapes import ESCAPED, FORGERY, governed, host, select


def test_topics_and_a_workers_log(cloud):
    homes = {name: f"h{n}" for n, name in enumerate(["#", "*", "a.b", "a%2Eb", "%s"])}
    aggregates = {name: governed(home) for name, home in homes.items()}
    cloud.seed({"hosts": list(map(host, homes.values())), "aggregates": aggregates})
    worker = cloud.worker()
    assert {name: select(cloud.client, aggregate=name)["host"] for name in homes} == homes
    with pytest.raises(errors.NoValidHost):
        cloud.client.select_destinations({"query": f"resources=VCPU:1&required={FORGERY}"})
    with pytest.raises(errors.InvalidRequest):
        cloud.connect(context={"user_name": FORGERY, "request_id": FORGERY}).status()
    log = worker.wait_for("status: InvalidRequest").log
    assert f"[None {ESCAPED}" in log and f"trait {ESCAPED}" in log and "in %s\n" in log
    assert log.replace("\n", "").isprintable() and "\nFORGED" not in log
    assert "sent to" not in log
