import pytest

from scheduler import Simulation, errors
from tests.support.plugins import MODULE
from tests.support.shapes import ask, free, host, hosts_of, select


def stacked(hosts, **stack):
    return Simulation({"hosts": hosts, "stacks": {"default": stack}}, plugin_modules=[MODULE])


def test_a_filter_sees_each_instances_own_properties_and_gets_its_options():
    hosts = [host(name, capabilities={"duty": name}) for name in ("db", "web")]
    simulation = stacked(hosts, filters=[{"name": f"{MODULE}.RoleFilter", "key": "duty"}])
    instances = [{"properties": {"role": role}} for role in ("web", "db", "web")]
    request = ask(instances=instances, hints={"role": 1}, specs={"role:tier": 1})
    answer = simulation.select_destinations(request)
    assert hosts_of(answer) == ["web", "db", "web"]
    assert (answer["hints"], answer["warnings"]) == ({"role": "honored"}, [])
    with pytest.raises(errors.NoValidHost, match=r"2 turned down by .*RoleFilter"):
        select(simulation)


def test_a_weigher_sees_each_instances_own_index():
    hosts = [host(name, capabilities={"number": n}) for name, n in {"a": 2, "b": 0, "c": 1}.items()]
    simulation = stacked(hosts, weighers={f"{MODULE}.NearestNumber": {"multiplier": 2}})
    assert hosts_of(simulation.select_destinations(ask(count=3))) == ["b", "c", "a"]
    assert [entry["score"] for entry in simulation.explain(ask())["ranked"]] == [2, 1, 0]


def test_a_veto_changes_no_score():
    hosts = [host("vetoed", ram=4096, capabilities={"role": "db"}), host("left", ram=1024)]
    simulation = stacked(hosts, filters=[f"{MODULE}.RoleFilter"], weighers={"RAMWeigher": 1})
    explanation = simulation.explain(ask())
    assert explanation["ranked"] == [{"host": "left", "score": 0.25}]
    assert explanation["rejected"]["vetoed"]["by"] == f"{MODULE}.RoleFilter"


def test_a_filter_cannot_alter_a_host():
    simulation = stacked([host("a", capabilities={"tags": ["x"]})], filters=[f"{MODULE}.Vandal"])
    select(simulation)
    assert simulation.get_host("a")["capabilities"] == {"tags": ["x"]}
    assert free(simulation, "a", "VCPU") == 63


def test_a_plugin_that_raises_fails_the_call_by_name_and_leaves_nothing_claimed():
    simulation = stacked([host("a")], filters=[f"{MODULE}.Broken"])
    with pytest.raises(errors.SchedulerError, match="Broken failed: KeyError") as failure:
        simulation.select_destinations(ask(count=2))
    assert type(failure.value) is errors.SchedulerError
    assert free(simulation, "a", "VCPU") == 64


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("SameHostFiltr", "no such filter is installed; did you mean 'SameHostFilter'"),
        ("RAMWeigher", "no such filter"),
        ("subprocess.Popen", "plugin_modules does not list 'subprocess'"),
        (f"{MODULE}.Path", "is not a subclass of HostFilter"),
        (f"{MODULE}.Gate", "missing 1 required positional argument: 'folder'"),
        ({"name": f"{MODULE}.RoleFilter", "keys": 1}, "has no option 'keys'; did you mean 'key'"),
    ],
)
def test_a_stack_is_checked_when_it_is_applied(entry, cause):
    with pytest.raises(errors.InvalidPolicy, match=rf"^stacks\.default\.filters\..*{cause}"):
        stacked([], filters=[entry])
