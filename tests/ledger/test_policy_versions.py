"""A version of the policy takes about the size of its change, and can still be read whole."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler import errors
from scheduler._ledger.tables.policies import delta_between, patched
from tests.support.kept import Witness, restore
from tests.support.ledgers import execute, migrate, stored
from tests.support.shapes import host

NAMES = [f"compute-{number:05}.example.org" for number in range(0, 10_000, 2)]
FLEET = {
    "hosts": [host("a", topology={"rack": "r1"}), host("b"), host("c")],
    "aggregates": {"big": {"hosts": NAMES}},
}

VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.0, 0, "", "a", "b"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "keys", "value"]), inner),
    max_leaves=15,
)


@given(VALUES, VALUES)
@settings(deadline=None, derandomize=True, database=None, max_examples=300)
def test_a_delta_leads_from_any_value_to_any_other(old, new):
    delta, copy = json.loads(json.dumps([delta_between(old, new), old]))
    assert json.dumps(patched(copy, delta), sort_keys=True) == json.dumps(new, sort_keys=True)


def test_each_edit_beside_thousands_of_hosts_stores_about_its_own_size(ledger, connect):
    client, follower = connect(ledger), connect(ledger)
    client.apply(FLEET)
    exports = {1: follower.export()}
    client.allocate_hosts("team", "ml", 1, topology={"rack": "r1"})
    scattered = sorted([*NAMES[5:], "compute-00777.example.org", "compute-09001.example.org"])
    for edit in (
        lambda: client.disable_host("b", "fan"),
        lambda: client.update_private_aggregate("team", "gpu-packing"),
        lambda: client.add_aggregate_hosts("big", ["compute-05001.example.org"]),
        lambda: client.remove_aggregate_hosts("big", [NAMES[2500]]),
        lambda: client.apply({"aggregates": {"big": {"hosts": scattered}}}),
        lambda: client.create_flavor("m1", {"vcpus": 1}),
    ):
        before = stored(ledger)
        edit()
        assert 0 < stored(ledger) - before < 1000
        exports[client.list_policy_versions()[0]["version"]] = client.export()
    assert follower.export() == connect(ledger).export() == client.export()
    assert client.diff_policy(4, 5) == [
        {"path": "aggregates.big.hosts", "before": None, "after": ["compute-05001.example.org"]}
    ]
    for version, then in exports.items():
        client.rollback_policy(version)
        assert client.export() | {"disabled": then["disabled"]} == then


def test_a_tenants_versions_push_out_only_its_own(ledger, connect):
    client = connect(ledger, project_storage_mb=0.5)
    client.apply({"hosts": FLEET["hosts"]})
    client.allocate_hosts("theirs", "b", 1)
    client.allocate_hosts("ours", "a", 1)
    client.create_flavor("m1", {"vcpus": 1})
    client.update_private_aggregate("theirs", "gpu-packing")
    diffs = {version: client.diff_policy(new=version) for version in (1, 2, 4, 5)}
    for number in range(15):
        client.allocate_hosts(f"p{number}", "a", 1)
        client.update_private_aggregate(f"p{number}", "gpu-packing")
        client.release_hosts(f"p{number}")
    versions = [one["version"] for one in client.list_policy_versions()]
    assert versions[:3] == [50, 49, 48] and versions[-4:] == [5, 4, 2, 1] and len(versions) < 15
    assert stored(ledger, "policies", "policy_deltas") < 5000
    assert {version: client.diff_policy(new=version) for version in diffs} == diffs
    assert [one["path"] for one in client.diff_policy(48, 49)] == ["private.p14.stack"]
    client.rollback_policy(1)
    assert client.list_flavors() == []
    assert [one["name"] for one in client.list_private_aggregates()] == ["ours", "theirs"]


def test_the_versions_of_format_4_are_read_from_beyond_later_ones(empty):
    restore("0.1.0", empty)
    migrate(empty)
    with Witness(empty, 1_800_000_400.0) as cloud:
        versions = [one["version"] for one in cloud.list_policy_versions()]
        diffs = [cloud.diff_policy(new=version) for version in versions]
        cloud.update_private_aggregate("team", "gpu-packing")
        cloud.delete_flavor("g1")
        assert [cloud.diff_policy(new=version) for version in versions] == diffs


def test_a_damaged_delta_is_named(sqlite_ledger, connect):
    client = connect(sqlite_ledger)
    for name in ("m1", "m2"):
        client.create_flavor(name, {})
    execute(sqlite_ledger, "UPDATE policy_deltas SET body = replace(body, 'm2', 'm3')")
    with pytest.raises(errors.Unavailable, match=r"damaged .*lead back to version 1"):
        client.diff_policy()
