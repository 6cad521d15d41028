"""A lease's hosts must still meet its request when it starts."""

import pytest

from scheduler import errors
from tests.support import plugins
from tests.support.leases import Clocked, Site
from tests.support.ledgers import execute
from tests.support.shapes import ask, host, hosts_of, refusal, start

X86 = [["x86_64", "kvm", "hvm"]]
#: What a request asks, a host that meets it, and one that does not.
CHANGES = {
    "capability": (
        {"specs": {"capabilities:driver": "s== 550"}},
        {"capabilities": {"driver": "550"}},
        {"capabilities": {"driver": "570"}},
    ),
    "image": (
        {"image": {"properties": {"hw_architecture": "x86_64"}}},
        {"capabilities": {"supported_instances": X86}},
        {},
    ),
    "zone": (
        {"availability_zone": "z1"},
        {"topology": {"zone": "z1"}},
        {"topology": {"zone": "z2"}},
    ),
    "host's trait": ({"specs": {"trait:CUSTOM_A": "required"}}, {"traits": ["CUSTOM_A"]}, {}),
    "forbidden trait": ({"specs": {"trait:CUSTOM_A": "forbidden"}}, {}, {"traits": ["CUSTOM_A"]}),
}


@pytest.fixture(params=CHANGES)
def change(request):
    return CHANGES[request.param]


@pytest.mark.parametrize("begins", [60, "now"])
def test_its_room_moves_off_a_host_that_has_changed(change, begins):
    asked, fitting, unfitting = change
    site = Site([host("a", 1, **fitting), host("b", 1, **unfitting)])
    site.lease("job", begins, 120, **asked)
    site.apply({"hosts": [host("a", 1, **unfitting), host("b", 1, **fitting)]})
    assert site.where("job") == ["b"]
    site.until(60)
    assert [claim["host"] for claim in site.run("job")] == ["b"]


def test_with_nowhere_to_go_it_is_at_risk_and_does_not_start(change):
    asked, fitting, unfitting = change
    site = Site([host("secret", 1, **fitting)])
    site.lease("job", 60, 60, **asked)
    site.apply({"hosts": [host("secret", 1, **unfitting)]})
    risk = site.get_lease("job")["at_risk"]
    assert "no longer meets the request" in risk and "secret" not in risk
    site.until(70)
    refusal(site, {"lease": "job"}, errors.Conflict)
    site.apply({"hosts": [host("secret", 1, **fitting)]})
    assert site.window("job") == ("active", 70, 120)


def test_a_card_that_was_swapped_for_another_model_is_not_given():
    def with_cards(*models):
        cards = [
            {"name": f"gpu{n}", "inventory": {"PGPU": 1}, "traits": [model]}
            for n, model in enumerate(models)
        ]
        return host("a", children=cards)

    site = Site([with_cards("CUSTOM_H100", "CUSTOM_A100")])
    site.lease("job", 60, 60, specs={"trait:CUSTOM_H100": "required"})
    site.apply({"hosts": [with_cards("CUSTOM_A100", "CUSTOM_H100")]})
    site.until(60)
    assert "a/gpu1" in site.run("job")[0]["allocations"]


def test_a_queued_lease_does_not_start_in_a_slot_that_no_longer_suits(change):
    asked, fitting, unfitting = change
    site = Site([host("a", 1, **fitting)])
    site.lease("first", "now", 60)
    site.queue("job", 60, **asked)
    site.apply({"hosts": [host("a", 1, **unfitting)]})
    site.until(90)
    assert site.window("job") == ("queued", None, None)
    site.apply({"hosts": [host("b", 1, **fitting)]})
    assert site.where("job") == ["b"]


def test_a_change_that_nobody_saw_is_found_at_the_start(sqlite_ledger):
    asked, fitting, unfitting = CHANGES["capability"]
    clock = [1000.0]
    with Clocked(sqlite_ledger, clock) as command:
        command.apply({"hosts": [host("a", **fitting)]})
        command.create_lease(ask(**asked), "+1h", "1h", id="job")
        command.apply({"hosts": [host("a", **unfitting), host("b", **fitting)]})
    clock[0] += 3600
    with Clocked(sqlite_ledger, clock) as command:
        assert hosts_of(command.select_destinations({"lease": "job"})) == ["b"]


def test_it_keeps_off_an_instance_that_has_come_since():
    site = Site([host("a", 1, ram=10**6), host("b", 1)])
    site.lease("job", 60, 60, hints={"different_host": "db"})
    assert site.where("job") == hosts_of(site.select_destinations(ask("db"))) == ["a"]
    site.confirm("db")
    site.until(60)
    assert site.where("job") == ["b"]


def test_whole_hosts_are_still_of_the_kind_that_was_asked_for():
    _, fitting, unfitting = CHANGES["capability"]
    site = Site([host("a", **fitting), host("b", **unfitting)])
    site.allocate_hosts("own", "ml", 1, capabilities={"driver": "550"}, start="+1h")
    site.apply({"hosts": [host("a", **unfitting), host("b", **fitting)]})
    site.until(60)
    assert site.get_private_aggregate("own")["hosts"] == ["b"]
    site.apply({"hosts": [host("b", **unfitting), host("a", **fitting)]})
    assert site.get_private_aggregate("own")["hosts"] == ["b"], "its project upgraded it"


def test_only_being_kept_for_other_projects_unseats_a_project_that_has_moved_in():
    site = Site([host("a"), host("b")])
    own = site.allocate_hosts("own", "ml", 1, duration="1h")
    start(site, "u", project_id="ml", aggregate="own")

    def risk(**metadata):
        site.apply({"aggregates": {"kept": {"hosts": own["hosts"], "metadata": metadata}}})
        return site.get_private_aggregate("own")["at_risk"]

    assert risk(instance_type="big") is None
    site.extend_lease(own["lease_id"], "1h")
    assert "kept for other projects" in risk(filter_tenant_id="bank")
    with pytest.raises(errors.NoValidHost, match="kept for other projects"):
        site.extend_lease(own["lease_id"], "1h")


def test_it_follows_the_label_that_it_names():
    site = Site(2, fleet={"aggregates": {"certified": {"hosts": "h0"}}})
    site.lease("job", 60, 60, aggregate="certified")
    site.apply({"aggregates": {"certified": {"hosts": "h1"}}})
    assert site.where("job") == ["h1"]


def test_a_queued_lease_gives_up_a_slot_that_a_sites_filter_turns_down():
    stacks = {"default": {"filters": [f"{plugins.MODULE}.RoleFilter"]}}
    site = Site([host("a", 1, capabilities={"role": "db"})], fleet={"stacks": stacks})
    site.lease("first", "now", 60, instances=[{"properties": {"role": "db"}}], count=0)
    site.queue("job", 60, instances=[{"properties": {"role": "db"}}], count=0)
    site.apply({"hosts": [host("a", 1, capabilities={"role": "web"})]})
    site.until(60)
    assert site.window("job") == ("queued", None, None)


def test_one_that_was_stored_before_its_alias_meant_anything_gets_the_device(sqlite_ledger):
    clock, aliases = [1000.0], {"h100": {"resource_class": "PGPU"}}
    with Clocked(sqlite_ledger, clock) as command:
        command.apply({"hosts": [host("cpu"), host("gpu", 1)], "pci_aliases": aliases})
        command.create_lease(ask(specs={"hw:marker": "h100:1"}), "+1h", "1h", id="job")
    alias = "replace(body, 'hw:marker', 'pci_passthrough:alias')"
    execute(sqlite_ledger, f"UPDATE leases SET body = {alias}")
    clock[0] += 3600
    with Clocked(sqlite_ledger, clock) as command:
        (selection,) = command.select_destinations({"lease": "job"})["selections"]
    assert selection["allocations"]["gpu"]["PGPU"] == 1


def test_an_operators_bound_on_load_does_not_unseat_it():
    cool = {"name": "NumericCapabilityFilter", "capability": "celsius", "max": 70}
    site = Site(
        [host("a", 1, capabilities={"celsius": 40})],
        fleet={"stacks": {"default": {"filters": [cool]}}},
    )
    site.lease("job", 60, 60)
    site.apply({"hosts": [host("a", 1, capabilities={"celsius": 75})]})
    site.until(60)
    assert site.window("job") == ("active", 60, 120)


def test_a_sites_own_filter_is_asked_again():
    stacks = {"default": {"filters": [f"{plugins.MODULE}.RoleFilter"]}}
    site = Site([host("a", capabilities={"role": "db"})], fleet={"stacks": stacks})
    request = ask(instances=[{"properties": {"role": "db"}}])
    site.create_lease(request, "+1h", "1h", id="job")
    site.apply({"hosts": [host("a", capabilities={"role": "web"})]})
    site.until(60)
    assert "turned down by" in site.get_lease("job")["at_risk"]
