"""Adding hosts to an aggregate and removing them, with patterns and exceptions."""

from fnmatch import fnmatchcase

import pytest

from scheduler import Simulation, errors
from tests.support.shapes import host


def test_hosts_are_carved_out_of_a_pattern_and_put_back():
    hosts = [host(name) for name in ("g10", "g11", "g20")]
    cloud = Simulation({"hosts": hosts, "aggregates": {"gpu": {"hosts": "g*", "stack": "default"}}})

    def standing():
        aggregate = cloud.get_aggregate("gpu")
        return aggregate["hosts"], aggregate["members"]

    assert cloud.remove_aggregate_hosts("gpu", ["g1*"])["warnings"] == []
    assert standing() == (["g*", "!g1*"], ["g20"])
    assert cloud.get_host("g10")["aggregates"] == ["default"]
    assert cloud.remove_aggregate_hosts("gpu", ["g1*"])["changed"] is None
    with pytest.raises(errors.Conflict, match=r"g10 is kept out of 'gpu' by '!g1\*'"):
        cloud.add_aggregate_hosts("gpu", ["g10"])
    assert cloud.add_aggregate_hosts("gpu", ["g1*"])["changed"] == "aggregates.gpu"
    assert standing() == (["g*"], ["g10", "g11", "g20"])


def test_a_teams_hosts_that_another_aggregate_opens_by_name_are_warned_of():
    shared = {"hosts": "g*", "accepts": {"projects": "*"}}
    cloud = Simulation({"hosts": [host("g1"), host("g2")], "aggregates": {"gpu": shared}})
    (warning,) = cloud.create_aggregate("ml", {"hosts": "g1", "accepts": {"projects": "ml"}})[
        "warnings"
    ]
    assert warning.startswith("aggregate 'ml' is not for its projects alone: others reach g1 ")
    assert cloud.create_aggregate("also", {"hosts": "g2", "stack": "default"})["warnings"] == []


@pytest.mark.parametrize(
    ("entries", "removed", "left", "members"),
    [
        (["g*", "g1"], "g*", [], []),
        (["g1", "g2", "c1"], "g*", ["c1"], ["c1"]),
        (["g*"], "*1", ["g*", "!*1"], ["g2"]),
        (["g*", "g1"], "g1", ["g*", "!g1"], ["g2"]),
        (["g*", "!g1"], "!g1", ["g*"], ["g1", "g2"]),
    ],
)
def test_no_host_that_is_removed_stays(entries, removed, left, members):
    hosts = [host(name) for name in ("g1", "g2", "c1")]
    cloud = Simulation({"hosts": hosts, "aggregates": {"a": {"hosts": entries}}})
    cloud.remove_aggregate_hosts("a", [removed])
    assert [cloud.get_aggregate("a")[key] for key in ("hosts", "members")] == [left, members]


def test_no_exception_is_kept_for_a_host_that_is_not_there():
    cloud = Simulation({"hosts": [host("g1")], "aggregates": {"a": {"hosts": "g*, !g1"}}})
    with pytest.raises(errors.NotFound, match="does not list 'g9'"):
        cloud.remove_aggregate_hosts("a", ["g9"])
    assert "exceptions too" in cloud.add_aggregate_hosts("default", ["!g1"])["warnings"][0]


def test_patterns_match_as_globs_do_whatever_their_ends():
    names = ["a", "aa", "aba", "a-1", "b-1", "a]", "a[", "a[1]", "a1"]
    patterns = ["*", "a*a", "a?", "*-1", "*b*", "[ab]-1", "a[!]]", "a[]]", "a[", "a[1]", "?*1]"]
    aggregates = {f"p{n}": {"hosts": [pattern]} for n, pattern in enumerate(patterns)}
    cloud = Simulation({"hosts": list(map(host, names)), "aggregates": aggregates})
    for n, pattern in enumerate(patterns):
        wanted = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        assert cloud.get_aggregate(f"p{n}")["members"] == sorted(wanted), pattern
