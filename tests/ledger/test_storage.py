"""What one project can make the ledger hold is bounded in bytes, and costs no other its history."""

import contextlib
import tracemalloc

import pytest

from scheduler import Simulation, errors
from scheduler._ledger.tables import log
from tests.support.kept import Witness, restore
from tests.support.ledgers import migrate, stored
from tests.support.shapes import ask, host, refusal, select, start

ROOMY = host("h", vcpus=10**6, ram=10**9)
KB, MB = 1000, 10**6
PAST_THE_LIMIT = r"project 'a' would take [\d,]+ bytes, and .* project_storage_mb allows 100,000"


def image(size, letter="x"):
    """One whose properties take about that many bytes."""
    each = min(size, 99 * KB)
    return {"properties": {f"k{n}": letter * each for n in range(size // each)}}


@pytest.fixture
def cloud_in():
    """A roomy host, and a clock that stands still."""

    def open_cloud(url, **options):
        cloud = opened.enter_context(Witness(url, 1_900_000_000.0, claim_timeout=10**6, **options))
        cloud.apply({"hosts": [ROOMY], "disabled": {"h": False}})
        return cloud

    with contextlib.ExitStack() as opened:
        yield open_cloud


def cycle_lease(cloud, name, project_id="a", **details):
    cloud.create_lease(ask(project_id=project_id, **details), "now", "1h", id=name)
    cloud.end_lease(name)


def leases_of(events):
    return [event["lease"]["id"] for event in events]


def test_a_refused_request_of_megabytes_costs_kilobytes(ledger, cloud_in):
    cloud = cloud_in(ledger)
    before = stored(ledger)
    request = ask("u", vcpus=10**7, image=image(4 * MB), project_id="a")
    refusal(cloud, request)
    assert stored(ledger) - before < 3 * KB
    why = cloud.why("u")
    assert (why["outcome"], why["cut"]) == ("refused", ["request.image"])
    assert why["request"]["flavor"]["vcpus"] == 10**7


def test_so_does_one_that_is_large_in_its_instances_or_in_its_outcome(sqlite_ledger, cloud_in):
    cloud = cloud_in(sqlite_ledger)
    members = [{"uuid": f"u{n}", **image(90 * KB)} for n in range(40)]
    refusal(cloud, ask(vcpus=10**7, instances=members))
    select(cloud, "wordy", hints={f"{n:0200}": 1 for n in range(2000)})
    assert stored(sqlite_ledger, "decisions", "choices") < 30 * KB
    assert cloud.why("u39")["cut"] == ["request.instances"]
    assert cloud.why("wordy")["cut"] == ["request.hints", "hints"]


def test_a_refusal_of_thousands_keeps_their_count_and_the_first_ids(ledger, cloud_in):
    cloud = cloud_in(ledger)
    error = refusal(cloud, ask(*(f"u{n}" for n in range(10_000)), vcpus=10**7))
    assert stored(ledger, "decisions", "choices") < 10 * KB
    assert cloud.why("u0") == cloud.why(error.request_id)
    assert cloud.why("u0")["cut"] == ["request.instances"]
    assert [one["count"] for one in cloud.list_decisions(refused=True)] == [10_000]


def test_a_refusal_of_a_thousand_is_whole():
    simulation = Simulation({"hosts": [ROOMY]})
    uuids = [f"{n:036}" for n in range(1000)]
    refusal(simulation, ask(*uuids, vcpus=10**7))
    assert simulation.why(uuids[-1])["cut"] == []


def test_what_instances_share_is_stored_once_and_goes_with_the_last(ledger, cloud_in, connect):
    cloud, follower = cloud_in(ledger), connect(ledger)
    follower.list_claims()
    # With flavors of their own, the instances share only a part of what they were asked with.
    members = [{"uuid": f"u{n}", "flavor": {"vcpus": n + 1}} for n in range(20)]
    request = {"instances": members, "image": image(99 * KB), "project_id": "a"}
    answer = cloud.select_destinations(request)
    assert stored(ledger) < 300 * KB, "once for the claims, and once in the log"
    assert follower.select_destinations(request) == answer
    for member in members[1:]:
        cloud.release(member["uuid"])
    for client in (follower, connect(ledger)):
        client.begin_move("u0", {"resize": {"vcpus": 2}})
        client.revert_move("u0")
        assert client.why("u0")["cut"] == ["request.image"], "the move asked with it too"
    follower.release("u0")
    assert stored(ledger, "claims", "shared_texts") == 0


def test_a_shared_text_outlives_an_alternate_and_another_projects_release(sqlite_ledger, connect):
    client = connect(sqlite_ledger)
    client.apply({"hosts": [host("a"), host("b")]})
    there = select(client, "ours", image=image(5 * KB), project_id="a")["host"]
    select(client, "theirs", image=image(5 * KB), project_id="b")
    client.release("theirs")
    client.claim_alternate("ours", "b" if there == "a" else "a")
    connect(sqlite_ledger).begin_move("ours")
    assert client.why("ours")["request"]["image"] == image(5 * KB)


def test_memory_holds_it_once_too(sqlite_ledger, cloud_in, connect):
    cloud, follower = cloud_in(sqlite_ledger), connect(sqlite_ledger)
    follower.list_claims()
    tracemalloc.start()
    try:
        for _ in range(50):
            cloud.select_destinations(ask(count=2, image=image(99 * KB)))
            follower.status()
        newcomer = connect(sqlite_ledger)
        assert len(newcomer.list_claims()) == 100
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 3 * MB, "a copy for each request would be 5 MB in each process"


def test_a_leases_request_is_not_copied_into_its_events(ledger, cloud_in):
    cloud = cloud_in(ledger)
    cycle_lease(cloud, "big", image=image(99 * KB), group={"name": "g", "policy": "affinity"})
    assert stored(ledger, "leases", "events") < 110 * KB
    asked = cloud.get_lease("big")["request"]
    assert asked["image"] == image(99 * KB)
    assert [event["lease"]["request"] for event in cloud.list_lease_events()] == [asked] * 2


def test_an_event_does_not_show_the_request_of_a_later_lease_with_its_id(sqlite_ledger, cloud_in):
    cloud = cloud_in(sqlite_ledger, project_storage_mb=1)
    for name in ("used", "next"):
        cycle_lease(cloud, name, image=image(60 * KB))
    cycle_lease(cloud, "used", "b", image=image(60 * KB, "y"))
    first, *_, last = cloud.list_lease_events()
    assert first["lease"]["request"] == {"count": 1}
    assert last["lease"]["request"]["image"] == image(60 * KB, "y")


def fill_with_claims(cloud):
    """Of no size, so that no host ever runs out."""
    with pytest.raises(errors.InvalidRequest, match=PAST_THE_LIMIT):
        for number in range(1000):
            select(cloud, f"u{number}", vcpus=0, ram=0, project_id="a")


def test_claims_past_the_limit_are_refused_by_every_worker_until_some_end(
    ledger, cloud_in, connect
):
    cloud = cloud_in(ledger, project_storage_mb=0.1)
    fill_with_claims(cloud)
    assert 50 * KB < stored(ledger, "claims") < 100 * KB
    with pytest.raises(errors.InvalidRequest, match=PAST_THE_LIMIT):
        select(cloud_in(ledger, project_storage_mb=0.1), project_id="a")
    select(cloud, project_id="b")
    cloud.release("u0")
    cloud.release("u1")
    select(cloud, project_id="a")


def test_a_project_past_its_limit_can_still_confirm_swap_move_and_end(sqlite_ledger, cloud_in):
    cloud = cloud_in(sqlite_ledger, project_storage_mb=0.1)
    cloud.create_lease(ask(project_id="a"), "+1h", "1h", id="later")
    fill_with_claims(cloud)
    cloud.apply({"hosts": [host("other")], "disabled": {"other": False}})
    assert cloud.begin_move("u0")["host"] == "other"
    with pytest.raises(errors.InvalidRequest, match=PAST_THE_LIMIT):
        cloud.begin_move("u1", {"image": image(20 * KB)})

    lowered = cloud_in(sqlite_ledger, project_storage_mb=0.01)
    lowered.confirm_move("u0")
    lowered.claim_alternate("u1", "other")
    lowered.confirm("u1")
    assert lowered.release("u2")["released"]
    lowered.now += 3600
    assert lowered.extend_lease("later", "1h")["state"] == "active"
    assert lowered.end_lease("later")["state"] == "ended"


def test_what_a_gateway_adopts_is_never_refused():
    simulation = Simulation({}, project_storage_mb=0.01)
    consumers = [{"id": f"vm{n}", "allocations": {"h": {"VCPU": 1}}} for n in range(100)]
    reading = {"report": ROOMY, "consumers": consumers}
    simulation.mirror_hosts([reading], simulation.get_mirror_state()["revision"])
    assert len(simulation.list_claims()) == 100


def test_live_leases_count_with_the_claims(sqlite_ledger, cloud_in):
    cloud = cloud_in(sqlite_ledger, project_storage_mb=0.1)
    large = ask(image=image(60 * KB), project_id="a")
    cloud.create_lease(large, "+1h", "1h", id="first")
    for more in (
        lambda: cloud.create_lease(large, "best-effort", "1h"),
        lambda: cloud.select_destinations(large),
    ):
        with pytest.raises(errors.InvalidRequest, match=PAST_THE_LIMIT):
            more()
    cloud.cancel_lease("first")
    cloud.select_destinations(large)


def test_a_private_aggregate_cannot_grow_past_the_limit_but_can_shrink():
    simulation = Simulation({"hosts": [host(f"h{n}") for n in range(99)]}, project_storage_mb=0.01)
    simulation.allocate_hosts("team", "a", 2)
    with pytest.raises(errors.InvalidRequest, match="project_storage_mb allows 10,000"):
        simulation.resize_private_aggregate("team", 99)
    assert len(simulation.resize_private_aggregate("team", 1)["hosts"]) == 1


def test_each_megabyte_of_the_limit_holds_five_hundred_ordinary_claims():
    simulation = Simulation(
        {"hosts": [ROOMY | {"name": f"compute-{n:04}"} for n in range(4)]}, project_storage_mb=1
    )
    request = ask(count=500, specs={"hw:cpu_policy": "shared"}, project_id="f" * 32)
    assert len(simulation.select_destinations(request)["selections"]) == 500


@pytest.mark.parametrize("limit", [{"project_storage_mb": 1}, {"max_decisions": 10}], ids=str)
def test_a_flood_of_decisions_pushes_out_only_its_own(ledger, cloud_in, limit):
    cloud = cloud_in(ledger, **limit)
    select(cloud, "theirs", project_id="b")
    select(cloud, "nobody's")
    for number in range(40):
        refusal(cloud, ask(f"u{number}", vcpus=10**7, image=image(9 * KB), project_id="a"))
    assert stored(ledger, "decisions", "choices") < 110 * KB
    for kept in ("theirs", "nobody's", "u39", "u35"):
        assert cloud.why(kept)["instance_uuid"] == kept
    with pytest.raises(errors.NotFound, match="of each project"):
        cloud.why("u0")


def test_many_projects_are_bounded_together_and_the_largest_give_way(sqlite_ledger, cloud_in):
    cloud = cloud_in(sqlite_ledger, project_storage_mb=0.5)
    for uuid in ("modest", "later"):
        select(cloud, uuid, project_id="small")
    for number in range(200):
        refusal(cloud, ask(vcpus=10**7, image=image(9 * KB), project_id=f"p{number // 8}"))
    assert 400 * KB < stored(sqlite_ledger, "decisions", "choices") < 510 * KB
    assert cloud.why("modest")["host"] == "h"


def test_a_flood_of_leases_pushes_out_only_its_own_and_no_cursor_repeats(ledger, cloud_in):
    cloud = cloud_in(ledger, project_storage_mb=0.2)
    cycle_lease(cloud, "theirs", "b")
    cloud.create_lease(ask("stays", project_id="a"), "now", "1h", id="overstayed")
    cloud.select_destinations({"lease": "overstayed"})
    cloud.end_lease("overstayed")
    for number in range(30):
        cycle_lease(cloud, f"l{number}", image=image(KB))
    assert stored(ledger, "leases") < 22 * KB
    assert stored(ledger, "events") < 22 * KB
    kept = {lease["id"] for lease in cloud.list_leases(finished=100)}
    assert kept >= {"theirs", "overstayed", "l29"} and "l0" not in kept
    events = cloud.list_lease_events()
    assert leases_of(events[:2] + events[-1:]) == ["theirs", "theirs", "l29"]
    assert events[-1]["cursor"] == 64


def test_events_wait_whole_for_the_broker_and_meanwhile_hold_up_new_leases(ledger, cloud_in):
    cloud = cloud_in(ledger, project_storage_mb=0.2)
    cloud.service.announce("worker", ["default"])
    made, sent = [], []
    with pytest.raises(errors.InvalidRequest, match=r"events of project 'a' wait for the broker"):
        for number in range(100):
            cycle_lease(cloud, f"l{number}", image=image(9 * KB))
            made += [f"l{number}"] * 2
    cycle_lease(cloud, "theirs", "b")
    cloud.service.send_events(sent.append)
    assert leases_of(sent) == [*made, "theirs", "theirs"]
    assert all(event["lease"]["request"]["image"] == image(9 * KB) for event in sent[:-2])
    cycle_lease(cloud, "again")
    assert stored(ledger, "leases") < 25 * KB


def test_the_log_is_bounded_in_bytes(ledger, cloud_in, monkeypatch):
    monkeypatch.setattr(log, "BYTES_KEPT", MB)
    cloud, asleep = cloud_in(ledger), cloud_in(ledger)
    for number in range(12):
        select(cloud, "u", image=image(500 * KB, chr(ord("a") + number)))
        cloud.release("u")
    start(cloud, "last")
    assert stored(ledger, "changes") < 2.6 * MB
    assert [claim["instance_uuid"] for claim in asleep.list_claims()] == ["last"]


def test_one_revision_larger_than_the_log_does_not_make_others_start_afresh(
    sqlite_ledger, cloud_in, monkeypatch, caplog
):
    monkeypatch.setattr(log, "BYTES_KEPT", MB)
    cloud, follower = cloud_in(sqlite_ledger), cloud_in(sqlite_ledger)
    start(cloud, "u", image=image(4 * MB))
    assert len(follower.list_claims()) == 1
    assert "afresh" not in caplog.text


def test_the_history_of_format_4_counts_against_the_limits(empty):
    restore("0.1.0", empty)
    migrate(empty)
    with Witness(empty, 1_800_000_400.0, project_storage_mb=0.1) as cloud:
        theirs = cloud.list_decisions(project_id="ml")
        before = len(cloud.list_decisions())
        refusal(cloud, ask(vcpus=10**7))
        assert len(cloud.list_decisions()) < before - 5
        assert cloud.list_decisions(project_id="ml") == theirs != []


def test_leases_that_instances_overstay_are_bounded(ledger, cloud_in):
    cloud = cloud_in(ledger, project_storage_mb=0.1)

    def overstay(name):
        request = ask(name, project_id="a", image=image(20 * KB))
        cloud.create_lease(request, "now", "1h", id=name)
        cloud.select_destinations({"lease": name})
        cloud.confirm(name)
        cloud.end_lease(name)

    for number in range(5):
        overstay(f"u{number}")
    with pytest.raises(errors.InvalidRequest, match="overstay leases of more than 100,000 bytes"):
        overstay("more")
    cloud.release("u0")
    overstay("more")
