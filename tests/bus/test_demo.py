from tests.support.shapes import host
from tests.support.story import assert_tells_the_story


def test_the_demo_runs_as_processes_on_a_broker_and_leaves_the_real_ledger_alone(cloud, tmp_path):
    demo = cloud.spawn("demo")
    assert demo.wait(120) == 0, demo.log
    assert f"is a process on the broker at 127.0.0.1:{cloud.broker.port}" in demo.log
    assert_tells_the_story(demo.log)
    assert not (tmp_path / "ledger.db").exists()


def test_the_demo_keeps_off_a_bus_that_is_in_use(cloud):
    cloud.seed({"hosts": [host("real")]})
    cloud.worker()
    demo = cloud.spawn("demo")
    assert demo.wait(120) == 2
    assert "give the demo another virtual host" in demo.log
    assert [entry["name"] for entry in cloud.client.list_hosts()] == ["real"]


def test_the_demo_names_a_wrong_password(cloud):
    demo = cloud.spawn("demo", "--transport-url", cloud.broker.url.replace(":guest", ":wrong"))
    assert demo.wait(120) == 4
    assert "ACCESS_REFUSED" in demo.log
