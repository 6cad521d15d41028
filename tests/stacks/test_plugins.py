import pytest

from scheduler import errors
from tests.support.plugins import MODULE
from tests.support.shapes import ask, free, host, hosts_of, passing, refusal, select, stacked


def test_a_filter_sees_each_instances_own_properties_and_gets_its_options():
    hosts = [host(name, capabilities={"duty": name}) for name in ("db", "web")]
    simulation = stacked(hosts, filters=[{"name": f"{MODULE}.RoleFilter", "key": "duty"}])
    instances = [{"properties": {"role": role}} for role in ("web", "db", "web")]
    request = ask(instances=instances, hints={"role": 1}, specs={"role:tier": 1})
    answer = simulation.select_destinations(request)
    assert hosts_of(answer) == ["web", "db", "web"]
    assert (answer["hints"], answer["warnings"]) == ({"role": "honored"}, [])
    assert simulation.explain(ask(specs={"un:read": 1}))["warnings"]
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


def test_a_filter_can_alter_neither_a_host_nor_a_request():
    simulation = stacked([host("a", capabilities={"tags": ["x"]})], filters=[f"{MODULE}.Vandal"])
    simulation.create_flavor("m1", {"vcpus": 1, "extra_specs": {"os": "linux"}})
    answer = simulation.select_destinations({"flavor": "m1", "hints": {"floor": 2}})
    assert answer["hints"] == {"floor": "ignored"}
    assert simulation.get_flavor("m1")["extra_specs"] == {"os": "linux"}
    assert simulation.get_host("a")["capabilities"] == {"tags": ["x"]}
    assert free(simulation, "a", "VCPU") == 63


def test_a_plugin_may_use_any_name_that_the_docs_do_not():
    wordy = f"{MODULE}.Wordy"
    simulation = stacked([host("a"), host("b")], driver=wordy, filters=[wordy], weighers=[wordy])
    assert select(simulation)["allocations"] == {"b": {"VCPU": 1, "MEMORY_MB": 1024}}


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
        ("RAMWeigher", "is a weigher, not a filter"),
        ("subprocess.Popen", "plugin_modules does not list 'subprocess'"),
        (f"{MODULE}.Path", "is not a subclass of HostFilter"),
        (f"{MODULE}.Gate", "missing 1 required positional argument: 'folder'"),
        (f"{MODULE}.Gat", "has no such class; did you mean 'Gate'"),
        (
            {"name": "IoOpsFilter", "max_io_ops_per_host": -1},
            "max_io_ops_per_host: must be greater",
        ),
        ({"name": "NumInstancesFilter", "max_instances_per_host": "many"}, "must be a valid int"),
        ({"name": "RamFilter", "ram_allocation_ratio": 2}, "takes no options"),
        ("NumericCapabilityFilter", "capability: is required"),
        ({"name": "NumericCapabilityFilter", "capability": "load"}, "needs min, max or both"),
        ({"name": f"{MODULE}.RoleFilter", "keys": 1}, "has no option 'keys'; did you mean 'key'"),
    ],
)
def test_a_stack_is_checked_when_it_is_applied(entry, cause):
    with pytest.raises(errors.InvalidPolicy, match=rf"^stacks\.default\.filters\..*{cause}"):
        stacked([], filters=[entry])


@pytest.mark.parametrize("how", ["raise", "exit"])
@pytest.mark.parametrize(
    "stack",
    [
        lambda how: {"filters": [{"name": f"{MODULE}.FailingFilter", "how": how}]},
        lambda how: {"weighers": {f"{MODULE}.FailingWeigher": {"how": how}}},
        lambda how: {"driver": {"name": f"{MODULE}.FailingDriver", "how": how}},
    ],
    ids=["filter", "weigher", "driver"],
)
def test_any_kind_of_plugin_that_fails_harms_no_other_aggregate(stack, how):
    simulation = stacked([host("a"), host("b")])
    simulation.apply(
        {"stacks": {"bad": stack(how)}, "aggregates": {"bad": {"hosts": "b", "stack": "bad"}}}
    )
    failure = refusal(simulation, ask(aggregate="bad"), errors.SchedulerError)
    assert type(failure) is errors.SchedulerError
    assert str(failure).startswith(f"{MODULE}.Failing")
    assert select(simulation)["host"] == "a"
    assert len(simulation.list_claims()) == 1


def test_a_driver_orders_the_hosts_and_may_leave_some_out():
    hosts = [host(name) for name in ("a", "b", "c", "skip")]
    simulation = stacked(hosts, driver={"name": f"{MODULE}.Backwards", "skip": "skip"})
    selection = select(simulation)
    assert (selection["host"], selection["alternates"]) == ("c", [{"host": "b"}, {"host": "a"}])
    assert passing(simulation, ask()) == ["a", "b", "c"]
    assert f"1 left out by {MODULE}.Backwards" in str(
        refusal(simulation, ask(force_hosts=["skip"]))
    )


def test_a_driver_cannot_offer_a_host_twice():
    simulation = stacked([host("a")], driver=f"{MODULE}.Stutter")
    assert "each at most once" in str(refusal(simulation, ask(), errors.SchedulerError))


def test_a_plugin_that_misdeclares_its_extra_specs_is_named():
    simulation = stacked([host("a")], filters=[f"{MODULE}.Misdeclared"])
    failure = refusal(simulation, ask(specs={"x": 1}), errors.SchedulerError)
    assert str(failure).startswith(f"{MODULE}.Misdeclared failed: TypeError")
