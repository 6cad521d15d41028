"""Calls share commits, and a long plan holds up no other call."""

import threading
import time
from functools import partial
from unittest.mock import Mock

import pytest

from scheduler import errors
from scheduler._ledger.ledger import Ledger
from scheduler._ledger.session import Session
from scheduler._service import committer, core, turns
from tests.support import plugins
from tests.support.batches import in_background, queue_up
from tests.support.leases import Clocked
from tests.support.ledgers import execute
from tests.support.shapes import ask, free, host, hosts_of, in_order, select, start
from tests.support.waiting import wait_until


@pytest.fixture
def batch(ledger, connect, monkeypatch):
    """Gives a client, and a way to have calls of it committed together."""
    client, session = connect(ledger), Ledger.session
    client.apply({"hosts": [host("h", gpus=3)]})
    start(client, "old", gpus=1)
    monkeypatch.setattr(committer, "SLOW_S", 60)

    def together(first, *others):
        followers = []

        def gathering(ledger, locked=False, **options):
            if locked and not followers:
                followers.extend(queue_up(client, others))
            return session(ledger, locked, **options)

        monkeypatch.setattr(Ledger, "session", gathering)
        (leader := in_background(first)).exception()
        return [one.exception() or one.result() for one in (leader, *followers)]

    return client, together


def calls_of(client):
    return (
        partial(select, client, "a", gpus=2),
        partial(select, client, "b", gpus=1),
        partial(client.release, "old"),
        partial(select, client, "c", gpus=1),
        partial(client.confirm, "a"),
    )


def test_each_call_of_a_batch_sees_those_before_it(batch, ledger, connect, monkeypatch):
    client, together = batch
    commits, commit = [], Session.commit
    monkeypatch.setattr(Session, "commit", lambda session: commits.append(commit(session)))
    a, b, released, c, confirmed = together(*calls_of(client))
    assert len(commits) == 1
    assert isinstance(b, errors.NoValidHost) and client.why(b.request_id)["instance_uuid"] == "b"
    assert released["released"] and confirmed["claim_id"] == a["claim_id"] != c["claim_id"]
    assert [claim["state"] for claim in client.list_claims()] == ["active", "pending"]
    assert connect(ledger).list_claims() == client.list_claims()


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_batch_that_fails_fails_whole_and_memory_follows_the_ledger(
    batch, ledger, connect, monkeypatch, is_committed
):
    client, together = batch
    before, commit = client.list_claims(), Session.commit

    def lost(session):
        monkeypatch.setattr(Session, "commit", commit)
        if is_committed:
            commit(session)
        raise errors.Unavailable("lost")

    monkeypatch.setattr(Session, "commit", lost)
    assert list(map(repr, together(*calls_of(client)))) == [repr(errors.Unavailable("lost"))] * 5
    assert client.list_claims() == connect(ledger).list_claims()
    assert (client.list_claims() == before) is not is_committed
    assert free(client, "h") == (0 if is_committed else 2)


def test_an_edit_ends_its_batch_and_binds_the_calls_behind_it(batch):
    client, together = batch
    report = partial(client.update_capabilities, host("h", gpus=1))
    _, _, refused = together(
        report, partial(client.confirm, "old"), partial(select, client, gpus=1)
    )
    assert isinstance(refused, errors.NoValidHost)


def test_no_call_enters_the_transaction_of_an_edit(batch):
    client, together = batch
    disabling = partial(client.disable_host, "h", "repairs")
    _, shown = together(disabling, partial(client.get_host, "h"))
    assert shown["disabled"] == "repairs"


def test_claims_that_are_committed_together_share_a_revision(batch, ledger):
    client, _ = batch
    ((before,),) = execute(ledger, "SELECT revision FROM head")
    assert all("selections" in answer for answer in client.select_many([ask()] * 20))
    assert execute(ledger, "SELECT revision FROM head")[0][0] == before + 1


@pytest.fixture
def long_plan(sqlite_ledger, connect, monkeypatch):
    """Gives a client, and a way to make calls in the pauses of a slow one. It counts the plans."""
    client, pause = connect(sqlite_ledger), turns.Turns.pause
    client.apply({"hosts": in_order("abcd", gpus=2)})
    select(client)
    monkeypatch.setattr(turns, "_SLICE_S", -1)

    def run(slow, *meanwhile):
        waiting, outcomes, plans = list(meanwhile), [], []
        plan = committer.Committer._plan

        def counted(*arguments):
            is_slow = threading.current_thread() is threading.main_thread()
            proposal = plan(*arguments)
            if is_slow:
                plans.append(proposal)
                if waiting and arguments[2] is not arguments[0]._state:
                    outcomes.extend(queue_up(client, [waiting.pop(0)]))
                    arguments[0]._turns.pace(gives_way=True)
                    wait_until(lambda: pause(arguments[0]._turns) or outcomes[-1].done())
                    clock[0] += 1
            return proposal

        clock, monotonic = [0], time.monotonic
        monkeypatch.setattr(committer, "time", Mock(monotonic=lambda: monotonic() + clock[0]))
        monkeypatch.setattr(committer.Committer, "_plan", counted)
        return slow(), [one.result() for one in outcomes], len(plans)

    return client, run


def test_a_slow_plan_stands_while_its_hosts_have_the_room(long_plan):
    client, run = long_plan
    slow = partial(client.select_destinations, ask(count=2, gpus=1, force_hosts=["a"]))
    answer, (small,), plans = run(slow, partial(select, client, force_hosts=["a"]))
    assert (hosts_of(answer), small["host"], plans) == (["a", "a"], "a", 1)


@pytest.mark.parametrize("as_a_lease", [False, True])
def test_one_whose_room_keeps_being_taken_still_finishes(long_plan, as_a_lease):
    client, run = long_plan
    request = ask(count=2, gpus=1, group={"name": "g", "policy": "affinity"})
    slow = partial(client.select_destinations, request)
    if as_a_lease:
        slow = partial(client.create_lease, request, "now", "1h")
    rivals = [partial(select, client, gpus=1, force_hosts=[name]) for name in "abcd"]
    answer, taken, plans = run(slow, *rivals)
    assert (hosts_of(answer), len(taken), plans) == (["d", "d"], 3, 4)


def test_a_long_plan_gives_way_and_keeps_its_snapshot(sqlite_ledger, connect, monkeypatch):
    client, others = connect(sqlite_ledger), []
    stacks = {"default": {"filters": [f"{plugins.MODULE}.Interrupted"], "weighers": ["RAMWeigher"]}}
    client.apply({"hosts": in_order("abc", gpus=1), "stacks": stacks})
    monkeypatch.setattr(turns, "_SLICE_S", -1)
    taking = partial(select, client, gpus=1, force_hosts=["c"])
    plugins.interruptions.append(lambda: others.extend(queue_up(client, [taking])))
    explained = client.explain(ask(gpus=1, count=3))
    assert explained["fits"] == {"default": 3} and len(explained["ranked"]) == 3
    assert [claim["host"] for claim in client.list_claims()] == ["c"]
    assert others[0].result()["host"] == "c"


def test_a_slow_lease_is_not_booked_over_another_on_a_host_that_is_private_till_then(long_plan):
    client, run = long_plan
    (name,) = client.allocate_hosts("own", "ml", 1, duration="1h")["hosts"]
    book = partial(client.create_lease, ask(gpus=2, force_hosts=[name]), "+2h", "1h")
    with pytest.raises(errors.NoValidHost):
        run(book, book)
    assert [lease["state"] for lease in client.list_leases()].count("reserved") == 1


def test_a_slow_plan_does_not_stand_on_a_host_that_has_lost_a_capability(long_plan):
    client, run = long_plan
    trusted = partial(host, "a", gpus=2)
    client.update_capabilities(trusted(capabilities={"trusted": "yes"}))
    slow = partial(client.select_destinations, ask(count=2, specs={"capabilities:trusted": "yes"}))
    with pytest.raises(errors.NoValidHost):
        run(slow, partial(client.update_capabilities, trusted(capabilities={"trusted": "no"})))


def test_no_call_overtakes_the_end_of_a_lease(sqlite_ledger, monkeypatch):
    clock, others, change = [1_900_000_000], [], core.change_leases
    with Clocked(sqlite_ledger, clock) as client:
        client.apply({"hosts": [host("h", gpus=1)]})
        client.create_lease(ask(gpus=1), "now", 60)
        clock[0] += 60

        def giving_way(state, **options):
            if not others:
                others.extend(queue_up(client, [partial(select, client, gpus=1)]))
                with client._backend._service._core.turns.released():
                    pass
            return change(state, **options)

        monkeypatch.setattr(core, "change_leases", giving_way)
        client.list_leases()
        assert others[0].result()["host"] == "h"


def test_a_client_that_is_far_behind_catches_up_before_it_locks(ledger, connect, monkeypatch):
    client, locked = connect(ledger), []
    client.apply({"hosts": [host("h")]})
    select(client)
    connect(ledger).apply({"hosts": [host(f"h{n}") for n in range(3)]})
    monkeypatch.setattr(committer, "_QUICKLY_READ_BYTES", 100)
    tail = Session.tail

    def noted(session, seen):
        if missed := tail(session, seen):
            locked.append(client._backend._service._ledger._locked is not None)
        return missed

    monkeypatch.setattr(Session, "tail", noted)
    assert select(client, force_hosts=["h2"])["host"] == "h2"
    assert locked == [False]
