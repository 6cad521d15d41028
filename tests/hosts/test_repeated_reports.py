"""A broadcast that is its host's last one again is not parsed or settled, unless it matters."""

import dataclasses
import itertools

import pytest

from scheduler import _config, errors
from tests.support.ledgers import execute
from tests.support.shapes import ask, host
from tests.support.world import call, is_up


@pytest.fixture
def worker(world):
    return world.start_worker()


@pytest.fixture
def repeat(world):
    """Broadcasts a report a few times over, in sequence."""
    numbers = itertools.count(1)

    def repeat(times=3, **details):
        for _ in range(times):
            world.broadcast(
                host("h", **{"gpus": 4, "boot_id": "b", "seq": next(numbers)} | details)
            )

    return repeat


def free(worker):
    return call(worker, "get_host", name="h")["free"]["PGPU"]


def reconfigure(worker, **options):
    worker.reconfigure(dataclasses.replace(_config.settings(_config.load(())), **options), {})


def test_use_becomes_foreign_when_its_claim_ends(worker, repeat):
    repeat()
    call(worker, "select_destinations", request=ask("u1", gpus=1))
    repeat(used={"PGPU": 1}, instances=["u1"])
    call(worker, "release", instance_uuid="u1")
    assert free(worker) == 4
    repeat(1, used={"PGPU": 1}, instances=["u1"])
    assert free(worker) == 3


@pytest.mark.parametrize("restarts", [False, True])
def test_time_alone_lets_a_claim_explain_use_that_has_not_risen(world, worker, repeat, restarts):
    other = world.start_worker()
    repeat(used={"PGPU": 1})
    call(worker, "select_destinations", request=ask("u1", gpus=1))
    call(worker, "confirm", instance_uuid="u1")
    for _ in range(5):
        repeat(used={"PGPU": 1})
        assert (free(worker), free(other)) == (2, 2)
        world.now += 60
        if restarts:
            world.listening.clear()
            worker = world.start_worker()
    repeat(1, used={"PGPU": 1})
    assert (free(worker), free(other)) == (3, 3)


def test_a_claim_is_confirmed_even_if_the_first_try_fails(world, worker, repeat):
    repeat(instances=["u1"])
    call(worker, "select_destinations", request=ask("u1", gpus=1))
    execute(world.ledger, "ALTER TABLE claims RENAME TO away")
    with pytest.raises(errors.Unavailable):
        repeat(1, instances=["u1"])
    execute(world.ledger, "ALTER TABLE away RENAME TO claims")
    repeat(1, instances=["u1"])
    assert [claim["state"] for claim in call(worker, "list_claims")] == ["active"]


def test_time_alone_makes_an_orphan_and_a_new_timeout_unmakes_it(world, worker, repeat):
    repeat(instances=[])
    call(worker, "select_destinations", request=ask("u1", gpus=1))
    call(worker, "confirm", instance_uuid="u1")
    for _ in range(6):
        assert not call(worker, "list_claims", orphans=True)
        repeat(instances=[])
        world.now += 60
    assert call(worker, "list_claims", orphans=True)
    reconfigure(worker, claim_timeout=1000)
    repeat(1, instances=[])
    assert not call(worker, "list_claims", orphans=True)


def test_a_host_that_went_down_or_was_deleted_returns(world, worker, repeat):
    repeat()
    world.wait(90)
    assert not is_up(worker)
    repeat(1)
    assert is_up(worker)
    call(worker, "delete_host", name="h")
    repeat(1)
    assert is_up(worker)


def test_it_overrides_what_only_another_worker_heard(world, worker):
    other, usual = world.start_worker(), host("h", gpus=4)
    for _ in range(3):
        world.broadcast(usual)
    other.hear([usual | {"used": {"PGPU": 4}}], world.now)
    worker.hear([usual], world.now)
    assert free(other) == 4


def test_what_another_worker_settled_is_settled_anew_by_the_next_report(world, worker):
    other = world.start_worker()
    report = host("h", gpus=4, used={"PGPU": 1}, instances=["u1"], boot_id="b")
    other.hear([report | {"seq": 1}], world.now)
    call(other, "select_destinations", request=ask("u1", gpus=1))
    call(other, "confirm", instance_uuid="u1")
    for seq, expected in (1, 2), (2, 3):
        worker.hear([report | {"seq": seq}], world.now)
        assert free(worker) == expected


def test_values_that_only_python_finds_equal_are_news(worker, repeat):
    for value in 1, 1.0, True:
        repeat(capabilities={"ssd": value})
        assert repr(call(worker, "get_host", name="h")["capabilities"]["ssd"]) == repr(value)


@pytest.mark.parametrize("seq", [True, -1, 2**63, 1.5, [4]])
def test_its_seq_is_still_checked(worker, repeat, caplog, seq):
    repeat()
    repeat(1, seq=seq)
    assert "Dropping a bad report of 'h': seq: " in caplog.text


def test_its_stamp_still_orders_the_reports_around_it(worker, repeat):
    repeat(5)
    repeat(1, seq=4, used={"PGPU": 4})
    assert free(worker) == 4
    repeat(1, boot_id="restarted")
    repeat(1, used={"PGPU": 4})
    assert free(worker) == 4


def test_it_is_checked_again_under_new_settings(worker, repeat, caplog):
    repeat(capabilities={"fpgas": "many"})
    reconfigure(worker, countable_capabilities={"fpgas": "FPGA"})
    repeat(1, capabilities={"fpgas": "many"})
    assert "Dropping a bad report of 'h': capabilities.fpgas: " in caplog.text


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("novelty", "cause"),
    [
        (2**1024, "is too large a number"),
        (nested(100), "is nested more than 100 deep"),
        (dict.fromkeys(map(chr, range(40, 2041)), 0), "has more than 2,000 keys"),
    ],
    ids=["number", "nesting", "keys"],
)
def test_a_short_broadcast_can_be_past_a_limit(worker, repeat, caplog, novelty, cause):
    repeat(1, novelty=novelty)
    assert cause in caplog.text
    assert not call(worker, "list_hosts")
