"""Several workers keep one calendar, and any of them may die."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from scheduler import _config, errors
from scheduler._service.service import Service
from tests.support import plugins
from tests.support.leases import HOUR, Clocked
from tests.support.shapes import ask, governed, host, refusal, select

DAY = 24 * HOUR


@pytest.fixture
def clock():
    return [1_900_000_000]


@pytest.fixture
def worker(clock):
    with contextlib.ExitStack() as opened:
        yield lambda ledger, **options: opened.enter_context(
            Clocked(ledger, clock, plugin_modules=[plugins.MODULE], **options)
        )


@pytest.fixture
def service(clock, sqlite_ledger):
    settings = _config.settings(_config.load(()))
    with contextlib.ExitStack() as opened:
        yield lambda *aggregates: opened.enter_context(
            contextlib.closing(
                Service(sqlite_ledger, settings, {}, clock=lambda: clock[0], aggregates=aggregates)
            )
        )


@pytest.fixture
def interrupted(sqlite_ledger, worker, monkeypatch):
    """Gives a worker in whose next plan a rival does something."""

    def interrupted(hosts, action, before=lambda _: None):
        one, rival = worker(sqlite_ledger), worker(sqlite_ledger)
        stack = {"filters": [f"{plugins.MODULE}.Interrupted"]}
        one.apply({"hosts": hosts, "stacks": {"default": stack}})
        before(one)
        monkeypatch.setattr(plugins, "interruptions", [lambda: action(rival)])
        return one

    return interrupted


def at_once(workers, action):
    barrier = threading.Barrier(len(workers))

    def run(one):
        barrier.wait()
        with contextlib.suppress(errors.NoValidHost):
            return action(one)

    with ThreadPoolExecutor(len(workers)) as pool:
        return list(pool.map(run, workers))


def happened(client):
    return [(event["lease"]["id"], event["type"][6:]) for event in client.list_lease_events()]


def test_racing_workers_book_an_hour_once_and_start_it_once(ledger, worker, clock):
    workers = [worker(ledger) for _ in range(4)]
    workers[0].apply({"hosts": [host("h", gpus=1)]})
    (lease,) = filter(None, at_once(workers, lambda w: w.create_lease(ask(gpus=1), "+1h", "1h")))
    at_once(workers, lambda w: w.create_lease(ask(gpus=1), "best-effort", "2h"))
    for _ in range(10):
        clock[0] += HOUR
        at_once(workers, lambda w: w.list_leases())
    events = worker(ledger).list_lease_events()
    assert [event["type"][6:] for event in events] == ["start", "end"] * 5
    assert [event["cursor"] for event in events] == list(range(1, 11))
    assert events[0]["lease"]["id"] == lease["id"] and len({e["id"] for e in events}) == 10


@pytest.mark.parametrize("lease_first", [True, False])
def test_a_lease_and_an_instance_do_not_both_win(interrupted, lease_first):
    calls = [lambda w: select(w, gpus=1), lambda w: w.create_lease(ask(gpus=1), "+1h", "1h")]
    winner, loser = calls[::-1] if lease_first else calls
    one = interrupted([host("h", gpus=1)], winner)
    with pytest.raises(errors.NoValidHost):
        loser(one)
    assert len(one.list_claims()) == 1


def test_an_instance_does_not_start_in_a_lease_that_has_just_ended(interrupted):
    def book(client):
        client.create_lease(ask(gpus=1), "now", "1h", id="l")

    one = interrupted([host("h", gpus=1)], lambda rival: rival.end_lease("l"), book)
    refusal(one, ask(gpus=1, lease="l"), errors.Conflict)


def test_a_duplicate_does_not_revive_a_lease_that_has_come_and_gone(interrupted):
    def create(client):
        return client.create_lease(ask(), "now", "1h", id="x")

    one = interrupted([host("h")], lambda rival: create(rival) and rival.end_lease("x"))
    with pytest.raises(errors.Conflict, match="made and finished meanwhile"):
        create(one)
    assert happened(one) == [("x", "start"), ("x", "end")]


def test_a_lease_does_not_replace_a_namesake_that_holds_nothing(interrupted):
    def queue(rival):
        rival.create_lease(ask(gpus=1), "best-effort", "1h", id="x")

    one = interrupted([host("h", gpus=1)], queue, lambda client: select(client, gpus=1))
    with pytest.raises(errors.Conflict, match="on other terms"):
        one.create_lease(ask(), "now", "1h", id="x")


def test_a_lease_sees_a_change_of_policy(interrupted):
    one = interrupted([host("h")], lambda rival: rival.disable_host("h", "repair"))
    with pytest.raises(errors.NoValidHost, match="disabled"):
        one.create_lease(ask(), "now", "1h")


def test_a_lease_sees_a_member_that_joined_its_group_on_another_host(interrupted):
    web = {"name": "web", "policy": "anti-affinity", "level": "rack"}
    hosts = [host(name, topology={"rack": "r"}) for name in "ab"]
    one = interrupted(hosts, lambda rival: select(rival, group=web, force_hosts=["a"]))
    with pytest.raises(errors.NoValidHost, match="anti-affinity"):
        one.create_lease(ask(group=web, force_hosts=["b"]), "+1h", "1h")


def test_room_that_a_rival_freed_during_a_draft_is_not_overlooked(interrupted):
    def fill(client):
        select(client, "u", gpus=1, force_hosts=["a"])
        client.create_lease(ask(gpus=1, force_hosts=["a"]), "best-effort", "1h", id="waiting")
        client.list_leases()

    one = interrupted([host(name, gpus=1) for name in "ab"], lambda rival: rival.release("u"), fill)
    one.create_lease(ask(force_hosts=["b"]), "+1h", "1h")
    assert one.get_lease("waiting")["state"] == "active"


def test_a_fault_in_keeping_time_stops_no_other_call(
    sqlite_ledger, worker, clock, monkeypatch, caplog
):
    client = worker(sqlite_ledger)
    client.apply({"hosts": [host("h", gpus=1)]})
    client.create_lease(ask(gpus=1), "+1m", "1h")
    monkeypatch.setattr("scheduler._leases.draft.Draft.start", None)
    clock[0] += 60
    refusal(client, ask(gpus=1))
    assert select(client)["host"] == "h" and "Leases cannot be started or ended" in caplog.text


def test_a_worker_leaves_slow_queues_to_its_own_thread_but_not_a_reservation_at_risk(
    sqlite_ledger, worker, clock, monkeypatch
):
    client = worker(sqlite_ledger)
    client.apply({"hosts": [host(name, gpus=1) for name in "abc"]})
    for name in "bc":
        select(client, f"on-{name}", gpus=1, force_hosts=[name])
    client.create_lease(ask(gpus=1), "+1h", "1h", id="reserved")
    client.create_lease(ask(gpus=1, force_hosts=["c"]), "best-effort", "1h", id="waiting")
    client.disable_host("a", "repair")
    monkeypatch.setattr("scheduler._service.core.SLOW_S", -1)
    settings = _config.settings(_config.load(()))
    with contextlib.closing(
        Service(sqlite_ledger, settings, {}, clock=lambda: clock[0], bus=Mock())
    ) as busy:
        busy.run_periodic_tasks()
        for name in "bc":
            busy.call({}, None, "release", {"instance_uuid": f"on-{name}"})

        def states():
            leases = busy.call({}, None, "list_leases", {})
            return [(one["state"], one["at_risk"]) for one in leases]

        assert states() == [("reserved", None), ("queued", None)]
        busy.serve_queues()
        assert states() == [("reserved", None), ("active", None)]


def test_a_slow_clock_does_not_overlook_a_lease_that_has_started(sqlite_ledger, worker, clock):
    fast, slow = worker(sqlite_ledger), worker(sqlite_ledger, skew=-600)
    fast.apply({"hosts": [host("h", gpus=1)]})
    fast.create_lease(ask(gpus=1), "now", "1h")
    with pytest.raises(errors.NoValidHost):
        slow.create_lease(ask(gpus=1), "now", "1m")


def test_everything_survives_a_restart(ledger, worker, clock):
    before = worker(ledger)
    before.apply(
        {"hosts": [host(n, gpus=1) for n in "ab"], "aggregates": {"default": {"preemption": True}}}
    )
    before.allocate_hosts("mine", "ml", 1, capabilities={"gpus": ">= 1"})
    for name in ("victim", "waiting"):
        before.create_lease(ask(name, gpus=1), "best-effort", "1h", True, id=name)
    before.select_destinations({"lease": "victim"})
    before.create_lease(ask(gpus=1), "+2m", "1m", id="reserved")
    after = worker(ledger)
    for listing in ("list_leases", "list_claims", "list_lease_events", "list_private_aggregates"):
        assert getattr(after, listing)() == getattr(before, listing)()
    clock[0] += 120
    assert worker(ledger).get_lease("victim")["overstaying"] == ["victim"]
    assert worker(ledger).list_claims() == before.list_claims()


def test_an_outage_costs_the_queue_nothing(sqlite_ledger, worker, clock):
    client = worker(sqlite_ledger)
    client.apply({"hosts": [host("h", gpus=1)]})
    client.create_lease(ask(gpus=1), "+1h", "1h", id="missed")
    client.create_lease(ask(gpus=1), "best-effort", "2h", id="waiting")
    clock[0] += DAY
    lease = worker(sqlite_ledger).get_lease("waiting")
    assert (lease["state"], lease["duration"]) == ("active", 2 * HOUR)
    assert happened(client) == [("missed", "end"), ("waiting", "start")]


def test_any_worker_starts_and_ends_but_only_its_own_plans(sqlite_ledger, worker, service, clock):
    client, stranger = worker(sqlite_ledger), service("other")
    client.apply({"hosts": [host("h", gpus=1)], "aggregates": {"gpu": governed("h")}})
    client.create_lease(ask(gpus=1), "+1h", "1h", id="reserved")
    client.create_lease(ask(gpus=1), "best-effort", "2h", id="waiting")
    client.allocate_hosts("mine", "ml", 1, start="+9h")
    for _ in range(2):
        clock[0] += HOUR
        assert stranger.run_periodic_tasks() == {"other"}
    assert [e["type"] for e in stranger.call({}, None, "list_lease_events", {})] == [
        "lease.start",
        "lease.end",
    ]
    assert service("gpu").run_periodic_tasks() == {"gpu", "mine"}
    assert stranger.call({}, None, "get_lease", {"id": "waiting"})["state"] == "active"


def test_events_are_sent_again_if_their_sender_fails(sqlite_ledger, worker, service, clock):
    client, first, second, sent = worker(sqlite_ledger), service(), service(), []
    client.apply({"hosts": [host("h")]})
    for name in "ab":
        client.create_lease(ask(), "now", "1h", id=name)

    def dies_after_one(event):
        if sent:
            raise errors.Unavailable("gone")
        sent.append(event)

    first.run_periodic_tasks()
    with pytest.raises(errors.Unavailable):
        first.send_events(dies_after_one)
    second.run_periodic_tasks()
    assert not second.send_events(sent.append)
    clock[0] += 5
    assert second.send_events(sent.append)
    assert not first.send_events(sent.append)
    client.end_lease("a")
    first.run_periodic_tasks()
    assert first.send_events(sent.append)
    assert sent == [client.list_lease_events()[at] for at in (0, 0, 1, 2)]


def test_old_leases_and_events_are_pruned_and_cursors_go_on(ledger, worker, clock):
    client = worker(ledger, lease_retention=DAY)
    client.apply({"hosts": [host("h")]})
    for name in ("gone", "overstayed"):
        client.create_lease(ask(name), "now", "1h", id=name)
    client.select_destinations({"lease": "overstayed"})
    client.confirm("overstayed")
    clock[0] += HOUR
    assert [event["cursor"] for event in client.list_lease_events(after=1, limit=2)] == [2, 3]
    clock[0] += DAY + 1
    client.create_lease(ask(), "now", "1h")
    assert [event["cursor"] for event in client.list_lease_events()] == [4, 5]
    assert client.get_lease("overstayed")["state"] == "ended"
    with pytest.raises(errors.NotFound, match="is kept for 1d"):
        client.get_lease("gone")
