"""The HTTP API over the bus, and each worker's own metrics."""

import re

from tests.support.cloud import write_config
from tests.support.http import ML, Api
from tests.support.scraping import Scrape
from tests.support.shapes import ask, host
from tests.support.waiting import wait_until


def client_of(cloud, process):
    url = re.search(r"http://[\d.:]+", process.wait_for("Serving").log)[0]
    return cloud.enter_context(Api(base_url=url, trust_env=False, timeout=60))


def test_a_worker_and_the_api_give_the_same_counts(cloud):
    worker = client_of(cloud, cloud.spawn("worker", "--metrics-bind=127.0.0.1:0"))
    api = client_of(cloud, cloud.spawn("api", "--bind=127.0.0.1:0"))
    cloud.client.update_capabilities(host("h", gpus=2, boot_id="b", seq=2))
    cloud.broadcast(host("h", gpus=9, boot_id="b", seq=1))
    assert api.answer("select_destinations", request=ask(gpus=1))["selections"][0]["host"] == "h"
    assert api.call("select_destinations", request=ask(gpus=2)).status_code == 409

    def counts(source):
        total = Scrape(source.get("/metrics")).total
        return [
            total("decisions_total", outcome="placed"),
            total("decisions_total", outcome="refused"),
            total("broadcasts_total"),
            total("dropped_broadcasts_total", reason="outdated"),
            total("fleet_free", resource_class="PGPU"),
        ]

    assert counts(worker) == [1, 1, 3, 1, 1]
    wait_until(lambda: counts(api) == counts(worker), seconds=60)
    names = {sample.name for sample in Scrape(worker.get("/metrics")).samples}
    assert {"scheduler_broadcast_lag_seconds", "scheduler_broadcast_backlog"} <= names


def test_lost_reports_and_unserved_aggregates_are_counted(cloud):
    cloud.seed({"aggregates": {"gpu": {"stack": "default"}}})
    cloud.configure(metrics_bind="127.0.0.1:0")
    worker = client_of(cloud, cloud.spawn("worker", "--aggregate=default"))
    cloud.broadcast(host("h", boot_id="b", seq=1))
    cloud.broadcast(host("h", boot_id="b", seq=4))
    total = Scrape(worker.get("/metrics")).total
    assert total("dropped_broadcasts_total", reason="missing") == 1
    assert [total("aggregate_unserved", aggregate=name) for name in ("default", "gpu")] == [0, 1]


def test_a_tenants_report_is_refused_over_the_bus_too(cloud):
    cloud.worker()
    tokens = cloud.folder / "tokens.yaml"
    tokens.write_text(f"tokens: [{{user: u, project: ml, token: {ML}}}]")
    own = write_config(cloud.folder / "api.conf", api={"tokens_file": tokens})
    api = client_of(cloud, cloud.spawn("api", "--bind=127.0.0.1:0", f"--config-file={own}"))
    assert api.call("update_capabilities", ML, report=host("h")).status_code == 403
    cloud.broadcast(host("h"))
    assert "host" not in api.answer("select_destinations", ML, request=ask())["selections"][0]
